"""The values that a weight may take: its grid. A weight is a level of the grid times its output channel's scale."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

import ml_dtypes
import numpy as np
from onnx import TensorProto

from mixq_onnx.ops.activations import E4M3_ROWS
from mixq_onnx.ops.builder import Builder
from mixq_onnx.ops.schema import Schema, Tensor

Columns = slice | np.ndarray
EVERY = slice(None)


@dataclass(frozen=True)
class Grid(ABC):
    """Fitted to one layer. Every method takes weights in units of their channel's scale."""

    name: ClassVar[str]
    bits: ClassVar[int] = 8
    grouped: ClassVar[bool] = False
    limit: ClassVar[float]
    """The level that a channel's largest weight gets."""
    min_opset: ClassVar[int]
    weight: ClassVar[Tensor] = Tensor("weight", ("N", "K"), TensorProto.INT8, stored=True)
    extras: ClassVar[Schema] = Schema()
    """What else a layer needs to give its levels."""

    @classmethod
    def fit(cls, units: np.ndarray) -> Self:
        return cls()

    @abstractmethod
    def nearest(self, units: np.ndarray, columns: Columns = EVERY) -> np.ndarray:
        """The nearest levels, as fp32, to some of the layer's columns."""

    @abstractmethod
    def store(self, levels: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, int]]:
        """The tensors, `weight` among them, and the attributes that hold [N,K] levels."""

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

    def nearest(self, units: np.ndarray, columns: Columns = EVERY) -> np.ndarray:
        levels = np.rint(units)
        return np.clip(levels, -self.limit, self.limit, out=levels)

    def store(self, levels: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, int]]:
        return {"weight": levels.astype(np.int8, order="C")}, {}


class Fp8Grid(Grid):
    name, limit, min_opset = "e4m3", 448.0, 19
    weight = Tensor("weight", ("N", "K"), TensorProto.FLOAT8E4M3FN, stored=True)

    def nearest(self, units: np.ndarray, columns: Columns = EVERY) -> np.ndarray:
        return E4M3_ROWS.round(units)

    def store(self, levels: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, int]]:
        return {"weight": levels.astype(ml_dtypes.float8_e4m3fn, order="C")}, {}

    @classmethod
    def levels_body(cls, b: Builder) -> str:
        return b("Transpose", b.fp32("weight"), perm=[1, 0])  # Transpose takes FP8 only from opset 21
