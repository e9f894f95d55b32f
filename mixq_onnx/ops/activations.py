"""Quantizing activations at run time, with one scale per row (token)."""

from abc import ABC, abstractmethod

import ml_dtypes
import numpy as np
from onnx import TensorProto

from mixq_onnx.ops.builder import Builder

SMALLEST_PEAK = 1e-30  # keeps 448 / peak finite in fp32


class Rows(ABC):
    """codes = round(z * (limit / peak)) in fp32, where peak is the row's largest magnitude."""

    name: str
    limit: float

    def quantize(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The codes, as fp32, and each row's scale."""
        peak = np.maximum(np.abs(z).max(-1, keepdims=True), np.float32(SMALLEST_PEAK))
        return self.round(z * (np.float32(self.limit) / peak)), peak / np.float32(self.limit)

    def product(self, b: Builder, z: str, weight: str) -> str:
        """The nodes for z @ weight, where `weight` is [K,N] on its grid."""
        peak = b("Max", b.reduce("ReduceMax", b("Abs", z), -1), SMALLEST_PEAK)
        scaled = b("Mul", z, b("Div", self.limit, peak))
        return b("Mul", self._product(b, scaled, weight), b("Div", peak, self.limit))

    @abstractmethod
    def round(self, values: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _product(self, b: Builder, scaled: str, weight: str) -> str: ...


class _Int8Rows(Rows):
    name, limit = "int8", 127.0

    def round(self, values: np.ndarray) -> np.ndarray:
        return np.rint(values)

    def _product(self, b: Builder, scaled: str, weight: str) -> str:
        # Both unsigned: unsigned by signed saturates on CPUs without VNNI, and signed by signed is 5 times slower.
        codes, levels = (
            b("Cast", b("Add", values, 128.0), to=TensorProto.UINT8) for values in (b("Round", scaled), b.fp32(weight))
        )
        return b.fp32(b("MatMulInteger", codes, levels, np.uint8(128), np.uint8(128)))


class _E4m3Rows(Rows):
    name, limit = "e4m3", 448.0

    def round(self, values: np.ndarray) -> np.ndarray:
        # ml_dtypes gives NaN where ONNX's Cast saturates.
        return np.clip(values, -self.limit, self.limit).astype(ml_dtypes.float8_e4m3fn).astype(np.float32)

    def _product(self, b: Builder, scaled: str, weight: str) -> str:
        return b("MatMul", b.fp32(b("Cast", scaled, to=TensorProto.FLOAT8E4M3FN)), b.fp32(weight))


INT8_ROWS: Rows = _Int8Rows()
E4M3_ROWS: Rows = _E4m3Rows()
