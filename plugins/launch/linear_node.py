"""The linear ops as nodes. Their size is M, the number of tokens."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from mixq_onnx.errors import MixQError
from mixq_onnx.ops import OPS, Linear, Packed
from mixq_onnx.plugins.launch import tactics, workspace
from mixq_onnx.plugins.launch.cases import PER_CHANNEL, random_case
from mixq_onnx.plugins.launch.decode import Decode
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.node import Node, Shapes, Tactic
from mixq_onnx.plugins.launch.product import Hopper, Portable

_MOST_ROWS = 2**31 - 2**24  # a grid's size and a tile's coordinates are 32-bit
_EXAMPLE_ROWS = 61  # of tokens and of channels, which are then repeated


class LinearNode(Node):
    spec: LayerSpec
    spec_type, tactic_types, ops = LayerSpec, (Decode, Hopper, Portable), OPS
    row_bounds = (2, *(2**power for power in range(3, 15)))

    @classmethod
    def of(cls, op_type: str, options: Mapping[str, Any], shapes: Shapes) -> Self:
        (n, outliers), (k,) = shapes["outlier_weight"], shapes["column_gain"]
        return cls(LayerSpec(op_type, n=n, k=k, outliers=outliers, **options))

    @classmethod
    def packed(cls, op: Linear, packed: Packed) -> Self:
        return cls(LayerSpec.of(op, packed))

    @classmethod
    def output_shapes(
        cls, op_type: str, options: Mapping[str, Any], shapes: Mapping[str, Sequence], constant: Callable[[int], Any]
    ) -> list[list]:
        leading = list(shapes["x"])[:-1]
        return [[*leading, shapes["scale" if name == "y" else "column_gain"][0]] for name in cls.ops[op_type].outputs]

    @property
    def varying(self) -> tuple[str, ...]:
        return tuple(name for name in self.op.inputs if name not in self.op.stored)

    def size(self, shapes: Shapes) -> int:
        for name in self.varying:  # an addend or a residual is never broadcast
            if (shape := tuple(shapes[name])) != (expected := (*tuple(shapes["x"])[:-1], self.spec.widths()[name])):
                raise MixQError(f"the {name} of a {self.spec.op_type} must have the shape {expected}, not {shape}")
        return self.largest_size(shapes)

    def largest_size(self, shapes: Shapes) -> int:
        if (m := math.prod(tuple(shapes["x"])[:-1])) > _MOST_ROWS:
            raise MixQError(f"a {self.spec.op_type} takes up to {_MOST_ROWS:,} tokens at once, not {m:,}")
        return m

    def rows(self, size: int) -> int:
        return size

    def example_size(self, rows: int) -> int:
        return rows

    def workspace_parts(self, size: int) -> dict[str, int]:
        return workspace.parts(self.spec, size)

    def workspace_bytes(self, size: int) -> int:
        return max(super().workspace_bytes(size), super().workspace_bytes(min(size, self.spec.weight_only_rows)))

    def candidates(self, rows: int, architecture: int, multiprocessors: int) -> Sequence[Tactic]:
        return tactics.candidates(self.spec, rows, architecture, multiprocessors)

    def example(self, rows: int) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        spec = self.spec
        case = random_case(spec.op, _EXAMPLE_ROWS, spec.k, spec.outliers, spec.numpy_type, spec.group_size)
        stored = {
            name: np.resize(array, (spec.n, *array.shape[1:])) if name in PER_CHANNEL else array
            for name, array in case.packed.arrays.items()
        }
        return stored, {name: np.resize(x, (rows, spec.widths()[name])) for name, x in case.feed(_EXAMPLE_ROWS).items()}

    @property
    def needs_fp8(self) -> bool:
        return self.spec.op.grid.name == "e4m3"
