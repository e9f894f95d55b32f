"""The struct that a kernel takes as its one argument. Every compilation checks the struct against this description."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum

from mixq_onnx.plugins.launch.expressions import Value, round_up


@dataclass(frozen=True)
class Matrix:
    address: Value
    rows: Value
    row_bytes: Value
    pitch: Value
    """In bytes, a multiple of 16."""


@dataclass(frozen=True)
class TensorMap:
    """How Hopper's copy engine moves boxes of a matrix. A box's rows are swizzled over their whole width."""

    matrix: Matrix
    box_rows: Value
    box_bytes: int = 128
    outer: tuple[tuple[Value, Value], ...] = ()
    """Further dimensions, each as its size and its stride in bytes."""
    box_layers: int = 1
    """A box's extent in the first of them."""


class Kind(IntEnum):
    """These names are those of `Kind` in kernels/layout.cuh."""

    POINTER = 0
    LONG = 1
    INT = 2
    FLOAT = 3
    MAP = 4

    @property
    def size(self) -> int:
        return {Kind.POINTER: 8, Kind.LONG: 8, Kind.MAP: 128}.get(self, 4)

    @property
    def alignment(self) -> int:
        return min(self.size, 64)


@dataclass(frozen=True)
class Field:
    name: str
    kind: Kind
    value: Value | float | TensorMap | None
    """None for a tensor map that the kernel doesn't use."""


def fields(kind: Kind, **values: Value | float | TensorMap | None) -> list[Field]:
    return [Field(name, kind, value) for name, value in values.items()]


def nested(member: str, inner: Iterable[Field]) -> list[Field]:
    """Return these fields as the parts of a member that is a struct itself."""
    return [replace(field, name=f"{member}.{field.name}") for field in inner]


class Argument:
    def __init__(self, struct: str, *groups: Iterable[Field]) -> None:
        self.struct, self.placed, end = struct, list[tuple[int, Field]](), 0
        for field in (field for group in groups for field in group):
            self.placed.append((round_up(end, field.kind.alignment), field))
            end = self.placed[-1][0] + field.kind.size
        self.size = round_up(end, max(field.kind.alignment for _, field in self.placed))

    def assertions(self) -> Iterator[str]:
        """Yield lines of C++ that fail to compile unless the struct has exactly this layout."""
        yield f'static_assert(sizeof({self.struct}) == {self.size}, "{self.struct} has another size");'
        for offset, field in self.placed:
            yield f"CHECK_FIELD({self.struct}, {field.name}, {offset}, Kind::{field.kind.name})"
