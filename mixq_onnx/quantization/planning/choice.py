"""This module defines what is asked for one layer, by flags or in a plan."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, TypeGuard

from mixq_onnx.ops import SCHEMES, Linear
from mixq_onnx.ops.weights import GROUP_SIZES
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.quantization.planning.schemes import DEFAULT_SCHEME, weight_only_scheme
from mixq_onnx.support.errors import MixQError

Outliers = int | Literal["auto"]
Columns = tuple[int, ...]

_LARGE_MODEL_K = 4096  # from here on, small groups cost more decode time than they save error


@dataclass(frozen=True)
class Choice:
    scheme: str = DEFAULT_SCHEME
    outliers: Outliers | Columns = "auto"
    """How many input columns stay float, or which, ascending."""
    group_size: int | None = None
    dynamic_outliers: bool = False
    rotate: bool = False

    @property
    def op(self) -> Linear:
        return Linear(self.scheme, dynamic=self.dynamic_outliers, rotated=self.rotate)

    @property
    def grouped(self) -> bool:
        return SCHEMES[self.scheme].grid.grouped

    def in_scheme(self, scheme: str) -> "Choice":
        """Return the choice in another scheme, with only the options that this scheme has."""
        grid, rows = SCHEMES[scheme]
        group_size, dynamic = self.group_size if grid.grouped else None, self.dynamic_outliers and rows is not None
        return Choice(scheme, self.outliers, group_size, dynamic, self.rotate)

    def weight_only(self) -> "Choice":
        return self.in_scheme(weight_only_scheme(Linear(self.scheme)))

    def grid_options(self, k: int) -> dict[str, int]:
        default = GROUP_SIZES[-1] if k >= _LARGE_MODEL_K else GROUP_SIZES[0]
        return {"group_size": int(self.group_size or default)} if self.grouped else {}

    def stored_bits(self, layer: Layer, outliers: int) -> int:
        """Count the bits of the weights, groups, outlier columns and their indices, scales, bias and gain."""
        size, bits = self.grid_options(layer.k).get("group_size"), SCHEMES[self.scheme].grid.bits
        channel = 8 * -(-bits * layer.k // 8) + (16 * -(-layer.k // size) if size else 0)
        return layer.n * (channel + 16 * outliers + 64) + 32 * outliers + 8 * layer.dtype.itemsize * layer.k

    def check_values(self, spell: Callable[[str], str]) -> None:
        """`spell` gives what a message calls each field."""
        if not (isinstance(self.scheme, str) and self.scheme in SCHEMES):
            raise MixQError(f"{spell('scheme')} is one of {', '.join(SCHEMES)}, not {self.scheme!r}")
        if not (is_count(self.outliers) or self.outliers == "auto"):
            raise MixQError(f"{spell('outliers')} is a number of columns from 0 up, or auto, not {self.outliers!r}")
        if self.group_size is not None and not (is_count(self.group_size) and self.group_size in GROUP_SIZES):
            sizes = ", ".join(map(str, GROUP_SIZES))
            raise MixQError(f"{spell('group_size')} is one of {sizes}, not {self.group_size!r}")
        for name in ("dynamic_outliers", "rotate"):
            if (value := getattr(self, name)) not in (True, False):
                raise MixQError(f"{spell(name)} is true or false, not {value!r}")
        if self.rotate and self.dynamic_outliers:
            raise MixQError(f"{spell('rotate')} can't go with dynamic outliers, which need each column's own weights")


def is_count(value: object) -> TypeGuard[int]:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0
