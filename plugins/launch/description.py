"""A launch as plain data, over raw pointers. Describing one needs no GPU."""

from collections.abc import Mapping
from dataclasses import dataclass

from mixq_onnx.plugins.launch.compiler import Source

Pointers = Mapping[str, int]
"""Device addresses, by the names of an op's inputs and outputs and of the workspace's parts."""


@dataclass(frozen=True)
class Matrix:
    address: int
    rows: int
    row_bytes: int
    pitch: int
    """In bytes, a multiple of 16."""


@dataclass(frozen=True)
class TensorMap:
    """How Hopper's copy engine moves boxes of a matrix. A box's rows are swizzled over their whole width."""

    matrix: Matrix
    box_rows: int
    box_bytes: int = 128
    outer: tuple[tuple[int, int], ...] = ()
    """Further dimensions, each as its size and its stride in bytes."""
    box_layers: int = 1
    """A box's extent in the first of them."""


@dataclass(frozen=True, kw_only=True)
class Launch:
    source: Source
    entry: str
    grid: tuple[int, int]
    threads: int
    params: bytes
    """The kernel's one argument, after its tensor maps."""
    maps: tuple[TensorMap | None, ...] = ()
    shared_bytes: int = 0
    cluster: int = 1
    zeroed: tuple[int, int] | None = None
    """The address and count of 32-bit words to clear first."""


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b
