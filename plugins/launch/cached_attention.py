"""The cached attention ops as nodes: a launch of attention_cache.cu, and then attention over the cache."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from mixq_onnx.ops import CachedAttention
from mixq_onnx.ops.attention import Attention
from mixq_onnx.plugins.launch.arguments import Argument, Kind, fields
from mixq_onnx.plugins.launch.attention_node import MOST_ROWS, AttentionNode
from mixq_onnx.plugins.launch.attention_spec import AttentionSpec, Size, check_heads
from mixq_onnx.plugins.launch.description import Launch, Pointers
from mixq_onnx.plugins.launch.expressions import MULTIPROCESSORS, Value, ceil_div, differ, maximum, minimum
from mixq_onnx.plugins.launch.node import Node, Shapes, Tactic
from mixq_onnx.plugins.launch.source import Source
from mixq_onnx.plugins.launch.spec import Spec

_SEPARATE = Attention("separate").name
_THREADS, _BLOCKS_ON_AN_SM = 256, 8


@dataclass(frozen=True)
class CachedSpec(Spec[CachedAttention]):
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rotary_size: int = 0
    interleaved: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_heads(self.op_type, self.head_size, self.rotary_size)


class _OverACache(AttentionSpec):
    cached = True


class CachedSize(NamedTuple):
    batch: Value
    tokens: Value
    past: Value
    """The rows of the past tensors."""
    total: Value
    angle_rows: Value

    @property
    def attention(self) -> Size:
        return Size(self.batch, self.tokens, maximum(self.past, self.total))


class CachedAttentionNode(Node):
    spec: CachedSpec
    spec_type, tactic_types = CachedSpec, AttentionNode.tactic_types
    row_bounds = AttentionNode.row_bounds

    @property
    def _attention(self) -> AttentionNode:
        spec = self.spec
        return AttentionNode(
            _OverACache(_SEPARATE, spec.dtype, spec.heads, spec.kv_heads, spec.head_size, spec.scale, causal=1)
        )

    def size(self, shapes: Shapes) -> CachedSize:
        (batch, tokens, _), total = shapes["qkv"], shapes["total_length"][0]
        return CachedSize(batch, tokens, shapes["past_key"][2], total, shapes["cos"][0] if self.op.rotary else total)

    def named_sizes(self, size: CachedSize) -> Mapping[str, Value]:
        own = {"P": size.past, "T": size.total, "positions": size.angle_rows, "angles": self.spec.rotary_size // 2}
        return {**self._attention.named_sizes(size.attention), **own}

    def excess(self, size: CachedSize) -> tuple[Value, str]:
        too_many, _ = self._attention.excess(size.attention)
        wrong_total = (size.total < size.tokens) + (size.total > minimum(size.past + size.tokens, size.angle_rows))
        return too_many + wrong_total + (size.tokens < 1), (
            f"a {self.spec.op_type} takes one new token or more, and up to {MOST_ROWS:,} keys and as many queries "
            "over all heads. Its total_length must cover the new tokens, and exceed neither those together with the "
            "past rows nor the rows of its rotary tables"
        )

    def value_bounds(self, size: CachedSize) -> dict[str, tuple[Value, str]]:
        return {"last_positions": (self._room(size), "that sequence is longer than the cache or the RoPE tables")}

    def rows(self, size: CachedSize) -> Value:
        return self._attention.rows(size.attention)

    def workspace_parts(self, size: CachedSize) -> dict[str, Value]:
        queries = size.batch * size.tokens * self.spec.heads * self.spec.head_size * self.spec.item_bytes
        return {"q": queries, **self._attention.workspace_parts(size.attention)}

    def candidates(self, rows: int, architecture: int, multiprocessors: int) -> Sequence[Tactic]:
        return self._attention.candidates(rows, architecture, multiprocessors)

    def launches_at(self, tactic: Tactic, size: CachedSize, at: Pointers) -> list[Launch]:
        cache = {"k": at["present_key"], "v": at["present_value"], "lengths": at["last_positions"]}
        return [self._append(size, at), *self._attention.launches_at(tactic, size.attention, {**at, **cache})]

    def _room(self, size: CachedSize) -> Value:
        """Return how many positions have a row in the cache, and in any rotary tables."""
        return minimum(size.attention.keys, size.angle_rows) if self.op.rotary else size.attention.keys

    def _append(self, size: CachedSize, at: Pointers) -> Launch:
        spec, keys = self.spec, size.attention.keys
        sizes = {"HEADS": spec.heads, "KV_HEADS": spec.kv_heads, "HEAD": spec.head_size, "THREADS": _THREADS}
        rotary = {"ROTARY_SIZE": spec.rotary_size, "INTERLEAVED": bool(spec.interleaved)}
        copies = maximum(differ(at["present_key"], at["past_key"]), differ(at["present_value"], at["past_value"]))
        rows = size.batch * maximum(size.tokens * (spec.heads + 2 * spec.kv_heads), copies * spec.kv_heads * keys)
        names = "qkv past_key past_value cos sin last_positions q present_key present_value"
        return Launch(
            kernel=Source.of("attention_cache.cu", sizes | rotary, DTYPE=spec.type_name),
            entry="append",
            grid=(minimum(ceil_div(rows * spec.head_size, 8 * _THREADS), _BLOCKS_ON_AN_SM * MULTIPROCESSORS), 1),
            threads=_THREADS,
            argument=Argument(
                "Params",
                fields(Kind.POINTER, **{name: at.get(name, 0) for name in names.split()}),
                fields(Kind.INT, batch=size.batch, tokens=size.tokens, past=size.past, keys=keys),
                fields(Kind.INT, room=self._room(size), copies=copies),
            ),
        )
