"""The linear layer with outlier columns, for any grid of weights and any rounding of activations:

z = x * column_gain                                   0 in the outlier columns; then rotated, if the op is
y = scale * (round_rows(z) @ levels.T + x[..., outlier_index] @ outlier_weight.T) + bias
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from onnx import FunctionProto, TensorProto

from mixq_onnx.ops.activations import Rows
from mixq_onnx.ops.builder import Builder
from mixq_onnx.ops.rotation import rotate, rotation_body, signs
from mixq_onnx.ops.schema import FORMAT_VERSION, SECOND_VERSION, SHORT_FLOAT_TYPE, TOKENS, Op, Schema, Tensor
from mixq_onnx.ops.weights import Grid

_LARGEST_OUTLIER = 2.0**15  # in units of the scale, so that it fits fp16
_BESIDE_THE_WEIGHT = (
    Tensor("scale", ("N",), TensorProto.FLOAT, stored=True),
    Tensor("column_gain", ("K",), stored=True),
    Tensor("outlier_index", ("O",), TensorProto.INT32, stored=True),
    Tensor("outlier_weight", ("N", "O"), SHORT_FLOAT_TYPE, stored=True),
    Tensor("bias", ("N",), TensorProto.FLOAT, stored=True),
)


def layer_sizes(n: int, k: int, outliers: int, group_size: int) -> dict[str, int]:
    """Return the sizes that a layer's schema names, for one from `k` columns to `n`."""
    return {"N": n, "K": k, "2K": 2 * k, "K/2": math.ceil(k / 2), "O": outliers, "G": math.ceil(k / group_size)}


@dataclass(frozen=True)
class Packed:
    """What one node stores. docs/format.md gives the shapes and types."""

    arrays: Mapping[str, np.ndarray]
    """In the order of the node's inputs."""
    options: Mapping[str, float]
    """The attributes that only some ops have."""

    @property
    def dtype(self) -> np.dtype:
        """Of the node's input and output."""
        return self.arrays["column_gain"].dtype


Rounder = Callable[[np.ndarray, np.ndarray], tuple[Grid, np.ndarray, np.ndarray]]
"""From the weights [N,K] and the outlier weights [N,O], in units of the scale: a grid, levels and outlier weights."""


@dataclass(frozen=True)
class Linear(Op):
    name: str
    grid: type[Grid]
    rows: Rows | None
    """None where activations stay float."""
    rotated: bool = field(default=False, kw_only=True)
    counted: bool = field(default=False, kw_only=True)
    """Whether a last input says how many of the rows are tokens. The results for the others may be anything."""

    @property
    def min_opset(self) -> int:
        return self.grid.min_opset

    @property
    def version(self) -> str:
        return SECOND_VERSION if self.rotated or self.counted else FORMAT_VERSION

    @property
    def schema(self) -> Schema:
        return self._uncounted_schema() + Schema((Tensor("count", (1,), TensorProto.INT32),) if self.counted else ())

    def _uncounted_schema(self) -> Schema:
        inputs = Tensor("x", (TOKENS, "K")), self.grid.weight, *_BESIDE_THE_WEIGHT
        return Schema(inputs, (Tensor("y", (TOKENS, "N")),)) + self.grid.extras

    @cached_property
    def per_channel(self) -> tuple[str, ...]:
        """The initializers that have a row for each output channel. Layers that are merged must agree on the others."""
        return tuple(name for name in self.stored if self.tensors[name].shape[0] == "N")

    def pack(
        self,
        weight: np.ndarray,
        bias: np.ndarray | None,
        outliers: np.ndarray,
        dtype: np.dtype,
        *,
        gain: np.ndarray | float = 1.0,
        mean: np.ndarray | None = None,
        rounder: Rounder | None = None,
    ) -> Packed:
        """`weight` is [N,K] in fp32.

        `gain`, above 0 and up to 1 for each column, moves range from the activations into the weights. With the `mean`
        input, the bias takes off the error that rounding the weights gives for it.
        """
        (n, k), dtype = weight.shape, np.dtype(dtype)
        column_gain = np.broadcast_to(gain * signs(k) if self.rotated else gain, k).astype(dtype)
        units, kept = weight / column_gain.astype(np.float32), weight[:, outliers]
        units[:, outliers] = column_gain[outliers] = 0
        units = rotate(units) if self.rotated else units
        scale = np.maximum(_peaks(units) / np.float32(self.grid.limit), _peaks(kept) / _LARGEST_OUTLIER)
        scale = np.maximum(scale, np.finfo(np.float32).tiny).astype(np.float32)
        units /= scale[:, None]
        grid, levels, kept = (rounder or self._round_to_nearest)(units, kept / scale[:, None])
        bias = np.zeros(n, np.float32) if bias is None else bias.astype(np.float32)
        if mean is not None:
            z = mean * column_gain.astype(np.float32)
            rounded = levels @ (rotate(z) if self.rotated else z) + kept @ mean[outliers]
            bias += weight @ mean - scale * rounded
        arrays, options = grid.store(levels)
        arrays |= {
            "scale": scale,
            "column_gain": column_gain,
            "outlier_index": np.asarray(outliers, np.int32),
            "outlier_weight": kept.astype(np.float16 if dtype == np.float32 else dtype, order="C"),
            "bias": bias,
        }
        return Packed({name: arrays[name] for name in self.stored}, options)

    def float_weight(self, packed: Packed) -> np.ndarray:
        """Return the weight [N,K] in fp32 that the stored tensors stand for."""
        stored = packed.arrays
        weight = self.grid.levels(stored, packed.options)
        weight = rotate(weight) if self.rotated else weight
        weight *= stored["column_gain"].astype(np.float32)
        weight[:, stored["outlier_index"]] = stored["outlier_weight"].astype(np.float32)
        weight *= stored["scale"][:, None]
        return weight

    def reference(self, x: np.ndarray, packed: Packed, *, weight_only: bool = False) -> np.ndarray:
        """In float64, but for the rounding of activations. `weight_only` is how the GPU computes a few rows."""
        stored = packed.arrays
        levels = self.grid.levels(stored, packed.options).astype(np.float64)
        z = x.astype(np.float32) * stored["column_gain"].astype(np.float32)
        z = rotate(z) if self.rotated else z
        total = z @ levels.T if weight_only else self._product(z, levels, packed)
        total += x[..., stored["outlier_index"]].astype(np.float64) @ stored["outlier_weight"].astype(np.float64).T
        return total * stored["scale"] + stored["bias"]

    def evaluate(
        self, inputs: dict[str, np.ndarray], packed: Packed, *, weight_only: bool = False
    ) -> dict[str, np.ndarray]:
        """The reference of the whole node, from and to its values by name."""
        return {"y": self.reference(inputs["x"], packed, weight_only=weight_only)}

    def function(self, opset: int) -> FunctionProto:
        b = Builder(opset)
        return self._function_of(b, self._body(b))

    def _body(self, b: Builder) -> list[str]:
        return [b.narrow(self._layer_body(b, b.fp32("x")))]

    def _layer_body(self, b: Builder, x: str) -> str:
        z = b("Mul", x, b.fp32("column_gain"))
        product = self._product_body(b, rotation_body(b, z) if self.rotated else z, self.grid.levels_body(b))
        kept = b("Transpose", b.fp32("outlier_weight"), perm=[1, 0])
        total = b("Add", product, b("MatMul", b("Gather", x, "outlier_index", axis=-1), kept))
        return b("Add", b("Mul", total, "scale"), "bias")

    def _round_to_nearest(self, units: np.ndarray, kept: np.ndarray) -> tuple[Grid, np.ndarray, np.ndarray]:
        grid = self.grid.fit(units)
        return grid, grid.nearest(units), kept

    def _product(self, z: np.ndarray, levels: np.ndarray, packed: Packed) -> np.ndarray:
        codes, scale = self.rows.quantize(z) if self.rows else (z, 1.0)
        return codes @ levels.T * scale

    def _product_body(self, b: Builder, z: str, levels: str) -> str:
        return self.rows.product(b, z, levels) if self.rows else b("MatMul", z, b.fp32(levels))


def _peaks(weight: np.ndarray) -> np.ndarray:
    return np.maximum(weight.max(1, initial=0), -weight.min(1, initial=0))
