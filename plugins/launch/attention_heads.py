"""The launch of attention_heads.cu, which gives Q and K their norm and RoPE."""

from typing import NamedTuple, Protocol

from mixq_onnx.plugins.launch.arguments import Argument, Kind, fields
from mixq_onnx.plugins.launch.attention_spec import AttentionSpec, JoinSpec, Size
from mixq_onnx.plugins.launch.description import Launch, Pointers
from mixq_onnx.plugins.launch.expressions import Value, ceil_div
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.source import Source

_THREADS = 256


class Tokens(NamedTuple):
    in_all: Value
    table_rows: Value
    streams: tuple[Value, Value] | None = None
    """The tokens that a sequence has in each of two streams, if the launch joins them."""


class _Heads(Protocol):
    @property
    def head_size(self) -> int: ...
    @property
    def rotary_size(self) -> int: ...
    @property
    def interleaved(self) -> int: ...


def copy_bytes(spec: AttentionSpec, size: Size) -> Value:
    """Return the room that the changed Q and K need. They keep the pitch of qkv, so that attention reads all alike."""
    return _tokens(spec, size) * spec.packed_width * spec.item_bytes if spec.op.transforms_heads else 0


def transform_heads(spec: AttentionSpec, size: Size, at: Pointers) -> list[Launch]:
    tokens = Tokens(_tokens(spec, size), size.tables * size.queries)
    counted = {**at, "count": at["offsets"] + 4 * size.batch} if spec.op.layout == "varlen" else at
    return [launch_transform(spec, tokens, counted, spec.epsilon)] if spec.op.transforms_heads else []


def head_lanes(head_size: int) -> int:
    """Return the threads that have one head, 8 values each. They are a power of 2."""
    return 1 << (head_size // 8 - 1).bit_length()


def rope_defines(spec: _Heads) -> dict[str, object]:
    """Return the parameters of rope.cuh."""
    return {"HEAD": spec.head_size, "ROTARY_SIZE": spec.rotary_size, "INTERLEAVED": bool(spec.interleaved)}


def launch_transform(
    spec: AttentionSpec | JoinSpec | LayerSpec, tokens: Tokens, at: Pointers, epsilon: float
) -> Launch:
    lanes, (first, second) = head_lanes(spec.head_size), tokens.streams or (0, 0)
    names = "qkv", "second", "gamma", "second_gamma", "cos", "sin", "copy", "count"
    source = Source.of(
        "attention_heads.cu",
        {"DTYPE": spec.type_name, "HEADS": spec.heads, "KV_HEADS": spec.kv_heads, **rope_defines(spec)},
        NORMED=spec.op.normed,
        JOINS=bool(tokens.streams),
        LANES=lanes,
        THREADS=_THREADS,
    )
    argument = Argument(
        "Params",
        fields(Kind.POINTER, **{name: at.get(name, 0) for name in names}),
        fields(Kind.INT, tokens=tokens.in_all, table_rows=tokens.table_rows, in_first=first, in_second=second),
        fields(Kind.FLOAT, epsilon=epsilon),
    )
    grid = ceil_div(tokens.in_all * (spec.heads + spec.kv_heads * (2 if tokens.streams else 1)), _THREADS // lanes), 1
    return Launch(kernel=source, entry="transform", grid=grid, threads=_THREADS, argument=argument)


def _tokens(spec: AttentionSpec, size: Size) -> Value:
    return size.queries if spec.op.layout == "varlen" else size.batch * size.queries
