"""4-bit weights in groups along K: level = base + step * code, with an INT8 base and step for each group.

The levels are whole numbers that fit INT8, so the same stored weights feed the INT8 tensor cores exactly.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from onnx import TensorProto

from mixq_onnx.ops.builder import Builder, Ref
from mixq_onnx.ops.schema import Schema, Tensor
from mixq_onnx.ops.weights import EVERY, Columns, Grid

GROUP_SIZES = (32, 64, 128)
DEFAULT_GROUP_SIZE = 128
TOP = 15  # the largest code


def valid_step(wanted: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(wanted), 1, 255 // TOP)


def valid_base(wanted: np.ndarray, step: np.ndarray) -> np.ndarray:
    """Return the nearest base with which every level fits INT8."""
    return np.clip(np.rint(wanted), -128, 127 - TOP * step)


@dataclass(frozen=True)
class Int4Grid(Grid):
    name, limit, min_opset = "int4", 127.0, 13
    bits, grouped = 4, True
    weight = Tensor("weight", ("N", "K/2"), TensorProto.INT8, stored=True)
    extras = Schema(
        (Tensor("groups", ("N", "G", 2), TensorProto.INT8, stored=True),), attributes=(("group_size", int),)
    )

    step: np.ndarray  # [N,G], from 1 to 17
    base: np.ndarray  # [N,G], from -128 to 127 - 15 * step
    group_size: int
    k: int

    @classmethod
    def fit(cls, units: np.ndarray, group_size: int = DEFAULT_GROUP_SIZE) -> Self:
        starts = np.arange(0, units.shape[1], group_size)
        low, high = np.minimum.reduceat(units, starts, axis=1), np.maximum.reduceat(units, starts, axis=1)
        return cls.spanning(low, high, group_size, units.shape[1])

    @classmethod
    def spanning(cls, low: np.ndarray, high: np.ndarray, group_size: int, k: int) -> Self:
        """The valid grid that comes closest to running from `low` to `high` in each group."""
        if group_size not in GROUP_SIZES:
            raise ValueError(f"a group has one of {GROUP_SIZES} columns, not {group_size}")
        step = valid_step((high - low) / TOP)
        return cls(step, valid_base((high + low - TOP * step) / 2, step), group_size, k)

    def nearest(self, units: np.ndarray, columns: Columns = EVERY) -> np.ndarray:
        step, base = self._by_column(columns)
        return np.clip(np.rint((units - base) / step), 0, TOP) * step + base

    def store(self, levels: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, int]]:
        step, base = self._by_column(EVERY)
        codes = np.pad(((levels - base) / step).astype(np.uint8), ((0, 0), (0, self.k % 2)))
        # INT8 and not UINT8, which TensorRT would widen to 32 bits.
        weight = np.ascontiguousarray(codes[:, 0::2] | codes[:, 1::2] << 4).view(np.int8)
        groups = np.stack([self.step, self.base], -1).astype(np.int8, order="C")
        return {"weight": weight, "groups": groups}, {"group_size": self.group_size}

    @classmethod
    def levels(cls, tensors: Mapping[str, np.ndarray], options: Mapping[str, float]) -> np.ndarray:
        k, pairs = len(tensors["column_gain"]), tensors["weight"].view(np.uint8)
        codes = np.stack([pairs & TOP, pairs >> 4], -1).reshape(len(pairs), -1)[:, :k]
        groups = tensors["groups"][:, np.arange(k) // int(options["group_size"])]
        return codes * groups[..., 0].astype(np.float32) + groups[..., 1]

    @classmethod
    def levels_body(cls, b: Builder) -> str:
        pairs = b("Mod", b("Cast", b("Transpose", "weight", perm=[1, 0]), to=TensorProto.INT32), np.int32(256))
        nibbles = b("Concat", b("Mod", pairs, np.int32(16)), b("Div", pairs, np.int32(16)), axis=1)  # [K/2,2N]
        k = b("Shape", "column_gain")
        codes = b("Slice", b("Reshape", nibbles, b("Concat", [-1], b("Shape", "scale"), axis=0)), [0], k)
        group = b("Div", b("Range", 0, b("Squeeze", k), 1), b("Constant", value_int=Ref("group_size", int)))
        groups = b("Cast", b("Transpose", "groups", perm=[2, 1, 0]), to=TensorProto.INT32)  # [2,G,N]
        step, base = (b("Gather", b("Gather", groups, part), group) for part in (0, 1))
        return b("Cast", b("Add", b("Mul", codes, step), base), to=TensorProto.INT8)

    def _by_column(self, columns: Columns) -> tuple[np.ndarray, np.ndarray]:
        group = np.arange(self.k)[columns] // self.group_size
        return self.step[:, group], self.base[:, group]
