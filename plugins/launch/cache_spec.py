"""What the kernels need to know about attention over a cache, and the arguments that they share."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from mixq_onnx.ops import Attention, CachedAttention
from mixq_onnx.ops.window import UNLIMITED, WIDEST
from mixq_onnx.plugins.launch.arguments import Field, Kind, fields, nested
from mixq_onnx.plugins.launch.attention_heads import head_lanes, rope_defines
from mixq_onnx.plugins.launch.attention_spec import AttentionSpec, CacheKind, Size, check_heads
from mixq_onnx.plugins.launch.description import Pointers
from mixq_onnx.plugins.launch.expressions import Value, maximum, minimum, where
from mixq_onnx.plugins.launch.spec import Spec
from mixq_onnx.support.errors import MixQError


@dataclass(frozen=True)
class CachedSpec(Spec[CachedAttention]):
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rotary_size: int = 0
    interleaved: int = 0
    query_epsilon: float = 0.0
    key_epsilon: float = 0.0
    window: int = 0
    softcap: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_heads(self.op_type, self.head_size, self.rotary_size)
        if self.op.window and not 0 < self.window <= WIDEST:
            raise MixQError(f"a {self.op_type} needs a window of 1 to {WIDEST:,} keys, not {self.window}")
        if self.op.int8 and (self.head_size % 16 or self.item_bytes != 2):
            raise MixQError(f"a {self.op_type} takes fp16 or bf16, and heads of a multiple of 16 values")
        if self.op.capped and not 0 < self.softcap < math.inf:
            raise MixQError(f"a {self.op_type} needs a positive softcap, not {self.softcap}")

    @cached_property
    def attention(self) -> AttentionSpec:
        """The attention that follows once the new tokens are in the cache."""
        op = self.op
        plain = Attention("varlen" if op.paged else "separate", capped=op.capped, sinks=op.sinks)
        sizes = self.heads, self.kv_heads, self.head_size
        left, cache = self.window - 1 if op.window else UNLIMITED, CacheKind(op.paged, op.int8)
        return AttentionSpec(
            plain.name, self.dtype, *sizes, self.scale, 1, left=left, softcap=self.softcap, cache=cache
        )

    @property
    def row_bytes(self) -> int:
        """Those of one head of one token in the cache."""
        return self.head_size * (1 if self.op.int8 else self.item_bytes)

    @property
    def token_defines(self) -> dict[str, object]:
        """The parameters of new_tokens.cuh."""
        op = self.op
        sizes = {"DTYPE": self.type_name, "HEADS": self.heads, "KV_HEADS": self.kv_heads, **rope_defines(self)}
        options = {"NORMED": op.normed, "POSITIONED": op.positioned, "CHUNKED": op.chunked, "SLIDES": op.slides}
        return sizes | options | {"PAGED": op.paged, "INT8_CACHE": op.int8, "LANES": max(head_lanes(self.head_size), 4)}


class CachedSize(NamedTuple):
    batch: Value
    tokens: Value
    """The new ones of a sequence, or with pages of all sequences."""
    past: Value
    """The rows of the past tensors, or of a page."""
    rows: Value
    """Those of the present tensors, or of a sequence's pages."""
    length: Value
    """The number that the host reads: `total_length` or `most_tokens`."""
    angle_rows: Value
    pages: Value = 0
    columns: Value = 0

    def room(self, spec: CachedSpec) -> Value:
        """Return how many tokens a sequence may have. A cache that slides sets no limit once it holds a window."""
        in_cache = where(self.rows < spec.window, self.rows, WIDEST) if spec.op.slides else self.rows
        return minimum(in_cache, self.angle_rows) if spec.op.rotary and not spec.op.positioned else in_cache

    def for_attention(self, keys: Value) -> Size:
        """Return the size of attention over a cache in which a sequence has so many rows."""
        return Size(self.batch, self.tokens, keys, pages=(self.pages, self.past, self.columns))


def token_fields(spec: CachedSpec, size: CachedSize, at: Pointers) -> list[Field]:
    """Return the member `tokens` of a kernel's argument."""
    at = {"lengths": at["past_lengths" if spec.op.paged else "last_positions"], **at}
    names = "qkv cos sin query_gamma key_gamma lengths offsets real_tokens position_ids"
    members = fields(Kind.POINTER, **{name: at.get(name, 0) for name in names.split()})
    members += fields(Kind.INT, batch=size.batch, tokens=size.tokens, room=size.room(spec), rows=size.rows)
    is_first_prompt = maximum(size.length, size.tokens) < minimum(size.length, size.tokens) + 1
    members += fields(Kind.INT, table_rows=size.angle_rows, is_first_prompt=is_first_prompt)
    return nested(
        "tokens", members + fields(Kind.FLOAT, query_epsilon=spec.query_epsilon, key_epsilon=spec.key_epsilon)
    )
