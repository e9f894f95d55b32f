"""The launch of attention_heads.cu, which gives Q and K their norm and RoPE."""

from mixq_onnx.plugins.launch.arguments import Argument, Kind, fields
from mixq_onnx.plugins.launch.attention_spec import AttentionSpec, Size
from mixq_onnx.plugins.launch.description import Launch, Pointers
from mixq_onnx.plugins.launch.expressions import Value, ceil_div
from mixq_onnx.plugins.launch.source import Source

_THREADS = 256


def copy_bytes(spec: AttentionSpec, size: Size) -> Value:
    """Return the room that the changed Q and K need. They keep the pitch of qkv, so that attention reads all alike."""
    return _tokens(spec, size) * spec.packed_width * spec.item_bytes if spec.op.transforms_heads else 0


def transform_heads(spec: AttentionSpec, size: Size, at: Pointers) -> list[Launch]:
    if not spec.op.transforms_heads:
        return []
    lanes, tokens = 1 << (spec.head_size // 8 - 1).bit_length(), _tokens(spec, size)
    source = Source.of(
        "attention_heads.cu",
        {"DTYPE": spec.type_name, "HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "HEAD": spec.head_size},
        ROTARY_SIZE=spec.rotary_size,
        INTERLEAVED=bool(spec.interleaved),
        NORMED=spec.op.normed,
        LANES=lanes,
        THREADS=_THREADS,
    )
    argument = Argument(
        "Params",
        fields(Kind.POINTER, **{name: at.get(name, 0) for name in ("qkv", "gamma", "cos", "sin", "copy")}),
        fields(Kind.INT, tokens=tokens, table_rows=size.tables * size.queries),
        fields(Kind.FLOAT, epsilon=spec.epsilon),
    )
    grid = ceil_div(tokens * (spec.heads + spec.kv_heads), _THREADS // lanes), 1
    return [Launch(kernel=source, entry="transform", grid=grid, threads=_THREADS, argument=argument)]


def _tokens(spec: AttentionSpec, size: Size) -> Value:
    return size.queries if spec.op.layout == "varlen" else size.batch * size.queries
