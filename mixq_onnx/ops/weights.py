"""A weight format, or grid: the values that a weight may take. A weight is a level times its output channel's scale.

A format is described here alone. Rounding, packing, planning, the launches and the native export all ask it, and its
kernel side is plugins/kernels/weights_NAME.cuh.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from mixq_onnx.ops.activations import E4M3_ROWS
from mixq_onnx.ops.builder import Builder
from mixq_onnx.ops.schema import Schema, Tensor
from mixq_onnx.support.arrays import Array, by_rows, copy_as, library_of, on_host

Columns = slice | np.ndarray
EVERY = slice(None)
GROUP_SIZES = (32, 64, 128)
"""The columns that a group can have."""
DEFAULT_GROUP_SIZE = 128

_GROUPS = Schema((Tensor("groups", ("N", "G", 2), TensorProto.INT8, stored=True),), attributes=(("group_size", int),))


@dataclass(frozen=True)
class Grid(ABC):
    """Fitted to one layer. Every method takes weights in units of their channel's scale.

    Unless the levels are FP8, those may also be PyTorch's tensors, as `support/arrays.py` describes.
    """

    name: ClassVar[str]
    limit: ClassVar[float]
    """The level that a channel's largest weight gets."""
    min_opset: ClassVar[int]
    bits: ClassVar[int] = 8
    """Those of one stored weight. Two weights of 4 bits share a byte."""
    level_type: ClassVar[type] = np.int8
    """The 8-bit type that holds every level exactly."""
    grouped: ClassVar[bool] = False
    """Whether each group of columns has 16 bits of its own, in `groups`. `fit` then takes a `group_size`."""
    affine: ClassVar[bool] = False
    """Whether it is an `Int4Grid`, whose base and step can be searched for, and written as a DequantizeLinear."""

    @classmethod
    def schema(cls) -> Schema:
        """Return what a layer stores for its levels. The first tensor is the weight."""
        if cls.bits == 4:  # INT8 and not UINT8, which TensorRT would widen to 32 bits.
            weight = Tensor("weight", ("N", "K/2"), TensorProto.INT8, stored=True)
        else:
            weight = Tensor(
                "weight", ("N", "K"), helper.np_dtype_to_tensor_dtype(np.dtype(cls.level_type)), stored=True
            )
        return Schema((weight,)) + (_GROUPS if cls.grouped else Schema())

    @classmethod
    def is_fp8(cls) -> bool:
        """Return whether its levels are FP8, which a GPU before Ada can't convert or multiply."""
        return cls.level_type is ml_dtypes.float8_e4m3fn

    @classmethod
    def fit(cls, units: np.ndarray) -> Self:
        return cls()

    @abstractmethod
    def nearest(self, units: np.ndarray, columns: Columns = EVERY) -> np.ndarray:
        """The nearest levels, as fp32, to some of the layer's columns."""

    def store(self, levels: Array) -> tuple[dict[str, np.ndarray], dict[str, int]]:
        """The tensors, `weight` among them, and the attributes that hold [N,K] levels."""
        return {"weight": on_host(by_rows(copy_as(levels, self.level_type.__name__)))}, {}

    @classmethod
    def levels(cls, tensors: Mapping[str, np.ndarray], options: Mapping[str, float]) -> np.ndarray:
        """The inverse of `store`."""
        return tensors["weight"].astype(np.float32)

    @classmethod
    def levels_body(cls, b: Builder) -> str:
        """The nodes for `levels`, transposed to [K,N]."""
        return b("Transpose", "weight", perm=[1, 0])


class Int8Grid(Grid):
    name, limit, min_opset = "int8", 127.0, 11

    def nearest(self, units: Array, columns: Columns = EVERY) -> Array:
        levels = units.round()
        return library_of(levels).clip(levels, -self.limit, self.limit, out=levels)


class Fp8Grid(Grid):
    name, limit, min_opset = "e4m3", 448.0, 19
    level_type = ml_dtypes.float8_e4m3fn

    def nearest(self, units: np.ndarray, columns: Columns = EVERY) -> np.ndarray:
        return E4M3_ROWS.round(units)

    @classmethod
    def levels_body(cls, b: Builder) -> str:
        return b("Transpose", b.fp32("weight"), perm=[1, 0])  # Transpose takes FP8 only from opset 21
