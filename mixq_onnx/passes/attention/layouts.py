"""This module tracks where batch, heads, tokens and columns lie as Reshape, Transpose and Expand move them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import NamedTuple, Self

from mixq_onnx.graph.shapes.sizes import Dim, Sizes
from mixq_onnx.passes.attention.block import Arrangement, Extent
from mixq_onnx.passes.attention.expressions import Expression, Step, size_of, step

AXES: dict[Arrangement, tuple[str, ...]] = {
    "heads": ("b", "h", "s", "d"),
    "batched": ("bh", "s", "d"),
    "tokens": ("b", "s", "hd"),
    "rows": ("bs", "hd"),
}
"""The roles that make up each axis, the slowest first."""

_HEADS_FIRST = (0, 2, 1, 3)
_READABLE: tuple[Arrangement, ...] = ("heads", "tokens", "batched")


class Factor(NamedTuple):
    role: str
    """One of b, h, s and d, or c for the copies of a KV head."""
    size: Dim


@dataclass(frozen=True)
class Layout:
    axes: tuple[tuple[Factor, ...], ...]
    """Without the factors of size 1."""

    @classmethod
    def of(cls, axes: Sequence[str], dims: Sequence[Dim]) -> Self:
        """`dims` is [B,H,S,D]."""
        sizes = dict(zip("bhsd", dims, strict=True))
        return cls(tuple(tuple(Factor(role, sizes[role]) for role in axis if sizes[role] != 1) for axis in axes))

    @property
    def factors(self) -> list[Factor]:
        return [factor for axis in self.axes for factor in axis]

    @property
    def heads(self) -> int:
        return int(dict(self.factors).get("h", 1))

    def fits(self, arrangement: Arrangement) -> bool:
        present, found = dict(self.factors), [[factor.role for factor in axis] for axis in self.axes]
        return found == [[role for role in axis if role in present] for axis in AXES[arrangement]]

    def permuted(self, order: Sequence[int]) -> "Layout":
        return Layout(tuple(self.axes[axis] for axis in order))

    def reshaped(self, dims: Sequence[Dim], sizes: Sizes) -> "Layout | None":
        """Return the new layout if each dimension is proved a product of factors. Only the heads may be split."""
        pending, axes = self.factors, []
        for dim in dims:
            axis: list[Factor] = []
            while (rest := sizes.quotient([dim], [factor.size for factor in axis])) != 1:
                if not rest or not pending:
                    return None
                role, size = pending.pop(0)
                if role == "h" and isinstance(rest, int) and int(size) > rest and not int(size) % rest:
                    pending.insert(0, Factor("c", int(size) // rest))
                    size = rest
                axis.append(Factor(role, size))
            axes.append(tuple(axis))
        return None if pending else Layout(tuple(axes))

    def unexpanded(self, dims: Sequence[Dim]) -> "Layout | None":
        """Return the layout before an Expand to this shape, if that repeats only heads. Other axes may be renamed."""
        if len(dims) != len(self.axes) or any(len(axis) > 1 for axis in self.axes):
            return None
        pairs = list(zip(self.axes, dims, strict=True))
        for (role, size), dim in ((axis[0], dim) for axis, dim in pairs if axis):
            if role not in "hc" if dim == 1 else isinstance(dim, str) != isinstance(size, str):
                return None
        return Layout(tuple((Factor(axis[0].role, dim),) if axis and dim != 1 else () for axis, dim in pairs))

    def by_head(self, name: str) -> Expression | None:
        """Return a value of this layout as [B,H,S,D], if a Transpose is all that it takes to reach an arrangement."""
        unmoved, head_size = tuple(range(len(self.axes))), int(dict(self.factors).get("d", 1))
        for order in permutations(unmoved) if len(unmoved) <= len(AXES["heads"]) else ():
            for arrangement in filter(self.permuted(order).fits, _READABLE):
                value = name if order == unmoved else step("Transpose", name, perm=order)
                return to_heads(value, arrangement, self.heads, head_size)
        return None


def to_heads(value: Expression, arrangement: Arrangement, heads: int, head_size: int) -> Expression:
    """Return [B,H,S,D] from any arrangement but rows. Reshape copies an axis for a 0, and fails on -1 if S is 0."""
    if arrangement == "batched":
        return split_batch(value, heads)
    if arrangement == "tokens":
        return step("Transpose", step("Reshape", value, (0, 0, heads, head_size)), perm=_HEADS_FIRST)
    return value


def split_batch(value: Expression, heads: int, *, may_broadcast: bool = False) -> Step:
    """Return [B,H,m,n] from [B*H,m,n]. A value that `may_broadcast` can also come as [1,m,n], and gives [1,1,m,n]."""
    single, rows = step("Unsqueeze", value, (1,)), size_of(value, 0)
    count = step("Where", step("Equal", rows, (1,)), (1,), (heads,)) if may_broadcast else (heads,)
    shape = _shape(step("Div", rows, count), count, (0, 0))
    return single if heads == 1 else step("Reshape", single, shape)


def from_tokens(value: Step, arrangement: Arrangement, extent: Extent) -> Step:
    """Return [B,S,H*D] in another arrangement."""
    if arrangement in ("tokens", "rows"):
        return value if arrangement == "tokens" else step("Reshape", value, (-1, extent.heads * extent.head_size))
    by_head = to_heads(value, "tokens", extent.heads, extent.head_size)
    assert isinstance(by_head, Step)
    if arrangement == "heads":
        return by_head
    shape = _shape(step("Mul", size_of(value, 0), (extent.heads,)), (1, 0, 0))
    return step("Squeeze", step("Reshape", by_head, shape), (1,))


def _shape(*sizes: Expression) -> Step:
    """Return a shape for Reshape. Max keeps ONNX Runtime from writing -1 for the only size that isn't a constant."""
    return step("Max", step("Concat", *sizes, axis=0), (0,))
