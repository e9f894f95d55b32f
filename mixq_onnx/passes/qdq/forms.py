"""This module writes each MixQ op as QuantizeLinear and DequantizeLinear around a MatMul, which TensorRT fuses.

Every form keeps the node's levels and rounds activations to the same codes, so only float rounding differs.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from mixq_onnx.ops import Linear, Packed
from mixq_onnx.ops.activations import SMALLEST_PEAK
from mixq_onnx.ops.builder import Builder
from mixq_onnx.ops.int4 import unpack_nibbles
from mixq_onnx.ops.rotation import BLOCK, HADAMARD, rotation_nodes

Arrays = dict[str, np.ndarray]

_POWERS = (-24, 7)  # any level times such a power of two is exact and finite in fp16
_INT4_ZERO = 8


@dataclass(frozen=True)
class Form(ABC):
    """A form computes y = product(x) + bias + x[..., outlier_index] @ outlier_weight."""

    op: Linear
    opset: int
    """The least that its nodes need."""
    note: str = ""
    """What the user should know of it."""

    def arrays(self, packed: Packed) -> Arrays:
        """Return what the nodes may read, by the names that `nodes` uses."""
        stored = packed.arrays
        kept = stored["outlier_weight"].astype(np.float32) * stored["scale"][:, None]
        shared = {role: stored[role] for role in ("column_gain", "outlier_index", "bias")}
        shared["hadamard"] = HADAMARD.astype(packed.dtype)
        return shared | {"outlier_weight": kept.T.astype(packed.dtype)} | self._weights(packed)

    def nodes(self, b: Builder, packed: Packed, *, nested: bool) -> str:
        """Add the nodes that read "x", and return their output. `nested` says that they go into an If, Loop or Scan."""
        y = b("Add", self._product(b, packed, nested), "bias")
        y = b("Cast", y, to=helper.np_dtype_to_tensor_dtype(packed.dtype))
        if not len(packed.arrays["outlier_index"]):
            return b("Concat", y, axis=0)  # as in the op's function, a Cast must not come last
        return b("Add", y, b("MatMul", b("Gather", "x", "outlier_index", axis=-1), "outlier_weight"))

    def _levels(self, packed: Packed) -> np.ndarray:
        """Return the levels [K,N], a byte each."""
        return self.op.grid.levels(packed.arrays, packed.options).astype(self.op.grid.level_type).T

    def _rotated(self, b: Builder, z: str, packed: Packed, dtype: np.dtype) -> str:
        """Add the op's rotation, if it has one. Unlike the op's function, this states every size that it can."""
        k = len(packed.arrays["column_gain"])
        if not self.op.rotated or k < BLOCK:
            return z
        matrix = "hadamard" if dtype == packed.dtype else b.fp32("hadamard")
        return rotation_nodes(b, z, k, b("Shape", z, end=-1), matrix)

    @abstractmethod
    def _weights(self, packed: Packed) -> Arrays: ...

    @abstractmethod
    def _product(self, b: Builder, packed: Packed, nested: bool) -> str:
        """Add the nodes of the product, and return its name. It is fp32."""


@dataclass(frozen=True)
class _PerToken(Form):
    """Q/DQ takes only constant scales, so each token's own scale is divided out before and multiplied in after."""

    def _weights(self, packed: Packed) -> Arrays:
        return {"weight": self._levels(packed), "scale": packed.arrays["scale"]}

    def _product(self, b: Builder, packed: Packed, nested: bool) -> str:
        assert self.op.rows
        limit = self.op.rows.limit
        z = self._rotated(b, b("Mul", b.fp32("x"), b.fp32("column_gain")), packed, np.dtype(np.float32))
        peak = b("Max", b.reduce("ReduceMax", b("Abs", z), -1), SMALLEST_PEAK)
        rounded = self._rounded(b, b("Mul", z, b("Div", limit, peak)))
        product = b("MatMul", rounded, b("DequantizeLinear", "weight", "scale", axis=1))
        return b("Mul", product, b("Div", peak, limit))

    def _rounded(self, b: Builder, scaled: str) -> str:
        # Given a zero point, ONNX Runtime makes the codes unsigned, and its product saturates on CPUs without VNNI.
        return b("DequantizeLinear", b("QuantizeLinear", scaled, 1.0, output_dtype=TensorProto.INT8), 1.0)


class _PerTokenFp8(_PerToken):
    def _rounded(self, b: Builder, scaled: str) -> str:
        zero: np.ndarray = np.zeros((), self.op.grid.level_type)
        return b("DequantizeLinear", b("QuantizeLinear", scaled, 1.0, zero), 1.0, zero)


class _ByteWeights(Form):
    """The product runs in the model's type, so DequantizeLinear gets only the part of the scale that is exact in it."""

    def _weights(self, packed: Packed) -> Arrays:
        power, rest = _split(packed.arrays["scale"])
        return {"weight": self._levels(packed), "power": power.astype(packed.dtype), "scale": rest}

    def _product(self, b: Builder, packed: Packed, nested: bool) -> str:
        product = b(
            "MatMul",
            self._rotated(b, b("Mul", "x", "column_gain"), packed, packed.dtype),
            _float_weight(b, "power", nested, axis=1),
        )
        return b("Mul", b.fp32(product), "scale")


class _Int4Weights(Form):
    """TensorRT's INT4 has no zero point and only whole groups. So K is padded, and a level is split in two:

    step * (code - 8) + offset, where the offset multiplies the sum of the group's activations.
    """

    def _weights(self, packed: Packed) -> Arrays:
        power, rest = _split(packed.arrays["scale"])
        codes = unpack_nibbles(packed.arrays["weight"], len(packed.arrays["column_gain"])).T
        codes = np.pad(codes.view(np.int8) - np.int8(_INT4_ZERO), ((0, _padding(packed)), (0, 0)))
        step, base = packed.arrays["groups"].astype(np.float32).T  # [G,N] each
        return {
            "weight": codes.astype(ml_dtypes.int4),
            "step": (step * power).astype(packed.dtype),
            "offset": ((base + _INT4_ZERO * step) * power).astype(packed.dtype),
            "scale": rest,
        }

    def _product(self, b: Builder, packed: Packed, nested: bool) -> str:
        size, groups = int(packed.options["group_size"]), packed.arrays["groups"].shape[1]
        z = self._rotated(b, b("Mul", "x", "column_gain"), packed, packed.dtype)
        if padding := _padding(packed):
            z = b("Pad", z, [0, padding], "", [-1])
        product = b("MatMul", z, _float_weight(b, "step", nested, axis=0, block_size=size))
        grouped = b("Reshape", b.fp32(z), b("Concat", b("Shape", z, end=-1), [groups, size], axis=0), allowzero=1)
        offsets = b("MatMul", b.reduce("ReduceSum", grouped, -1, keepdims=False), b.fp32("offset"))
        return b("Mul", b("Add", b.fp32(product), offsets), "scale")


def _float_weight(b: Builder, scale: str, nested: bool, **options: int) -> str:
    weight = b("DequantizeLinear", "weight", scale, **options)
    # Flatten does nothing to a matrix. It hides the pattern from ONNX Runtime's MatMulNBits fusion, which fails to
    # load a model whose weight is in an outer scope.
    return b("Flatten", weight) if nested else weight


def _split(scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a power of two, and what is left of the scale."""
    power = np.exp2(np.clip(np.floor(np.log2(np.abs(scale))), *_POWERS))
    return power, scale / power


def _padding(packed: Packed) -> int:
    return -len(packed.arrays["column_gain"]) % int(packed.options["group_size"])


def form_of(op: Linear) -> Form:
    """Return the form of a plain op that finds no outliers at run time. It follows from the weight format."""
    grid = op.grid
    if grid.affine and not op.rows:
        return _Int4Weights(op, 21)
    why = "TensorRT has no INT8 by INT4 product" if grid.affine else f"TensorRT has no {grid.name} weights"
    note = f"{why}, so {op.scheme} weights take 8 bits each." if grid.bits < 8 else ""
    if not op.rows:
        return _ByteWeights(op, 19, note)
    return _PerTokenFp8(op, 19, note) if grid.is_fp8() else _PerToken(op, 21, note)
