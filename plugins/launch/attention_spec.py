"""What the kernels need to know about one attention node, and about one call of it."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from mixq_onnx.ops.attention import LARGEST_HEAD, Attention
from mixq_onnx.ops.heads import kernels_take
from mixq_onnx.ops.join import JoinStreams
from mixq_onnx.ops.window import HIDDEN, UNLIMITED, WIDEST
from mixq_onnx.plugins.launch.expressions import Value
from mixq_onnx.plugins.launch.spec import Spec
from mixq_onnx.support.errors import MixQError


class CacheKind(NamedTuple):
    paged: bool
    int8: bool


@dataclass(frozen=True)
class AttentionSpec(Spec[Attention]):
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    causal: int
    epsilon: float = 0.0
    rotary_size: int = 0
    interleaved: int = 0
    left: int = UNLIMITED
    right: int = UNLIMITED
    outside: float = 0.0
    softcap: float = 0.0
    cache: CacheKind | None = None
    """That of a cache from which the keys come. The queries then lie token by token, and `left` may set a window."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.head_size <= LARGEST_HEAD:
            raise MixQError(f"a {self.op_type} takes heads of up to {LARGEST_HEAD} values, not {self.head_size}")
        if not 0 < self.kv_heads <= self.heads or self.heads % self.kv_heads:
            raise MixQError(f"the {self.heads} heads of a {self.op_type} can't share {self.kv_heads} KV heads")
        if self.op.transforms_heads:
            check_heads(self.op_type, self.head_size, self.rotary_size)
        if self.op.capped and not 0 < self.softcap < math.inf:
            raise MixQError(f"a {self.op_type} needs a positive softcap, not {self.softcap}")
        has_sizes = all(UNLIMITED <= size <= WIDEST for size in (self.left, self.right))
        if self.op.windowed and (self.causal or not has_sizes or not self.outside <= HIDDEN):
            raise MixQError(
                f"a {self.op_type} can't be causal too, and needs sizes from {UNLIMITED} to {WIDEST:,} "
                f"and at most {HIDDEN:,.0f} outside its window"
            )

    @property
    def is_triangular(self) -> bool:
        """Whether a query's keys grow in number with its position."""
        return bool(self.causal) or self.left == UNLIMITED != self.right

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def packed_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_size

    @property
    def aligned(self) -> bool:
        """Whether every head starts at a multiple of 16 bytes."""
        return self.head_size * self.item_bytes % 16 == 0

    @property
    def wide_head(self) -> int:
        """The padded head size of Hopper's kernel, and of the keys' INT8 codes."""
        return max(64, 1 << (self.head_size - 1).bit_length())


@dataclass(frozen=True)
class JoinSpec(Spec[JoinStreams]):
    heads: int
    kv_heads: int
    head_size: int
    epsilon: float = 0.0
    rotary_size: int = 0
    interleaved: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if min(self.heads, self.kv_heads, self.head_size) < 1 or self.head_size > LARGEST_HEAD:
            raise MixQError(f"a {self.op_type} takes one head or more of each kind, of up to {LARGEST_HEAD} values")
        check_heads(self.op_type, self.head_size, self.rotary_size)


def check_heads(op_type: str, head_size: int, rotary_size: int) -> None:
    """Refuse heads whose norm or RoPE the kernels can't do."""
    if not kernels_take(head_size, rotary_size):
        raise MixQError(f"a {op_type} can't have heads of {head_size} values with RoPE on {rotary_size} of them")


class Size(NamedTuple):
    """With variable lengths, `queries` and `keys` both count all tokens."""

    batch: Value
    queries: Value
    keys: Value
    bias: tuple[Value, ...] = (1, 1, 1, 0)
    tables: Value = 1
    """The sequences that RoPE's tables have rows for."""
    pages: tuple[Value, Value, Value] = (0, 0, 0)
    """Those of a paged cache, the rows of each, and the columns of their table."""
