"""4-bit weights in groups along K: level = base + step * code, with an INT8 base and step for each group.

The levels are whole numbers that fit INT8, so the same stored weights feed the INT8 tensor cores exactly.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from onnx import TensorProto

from mixq_onnx.ops.builder import Builder, Ref
from mixq_onnx.ops.weights import DEFAULT_GROUP_SIZE, EVERY, Columns, Grid
from mixq_onnx.support.arrays import Array, beside, by_rows, copy_as, library_of, on_host

TOP = 15  # the largest code


def valid_step(wanted: Array) -> Array:
    return wanted.round().clip(1, 255 // TOP)


def valid_base(wanted: Array, step: Array) -> Array:
    """Return the nearest base with which every level fits INT8."""
    return wanted.round().clip(-128, None).clip(None, 127 - TOP * step)


def pack_nibbles(codes: Array) -> np.ndarray:
    """Return codes [N,K] from 0 to 15 as bytes [N,K/2], with each even column in the low half."""
    codes = copy_as(codes, "uint8")
    pairs = codes[:, 0::2]
    pairs[:, : codes.shape[1] // 2] |= codes[:, 1::2] << 4
    return on_host(by_rows(pairs)).view(np.int8)


def unpack_nibbles(weight: np.ndarray, k: int) -> np.ndarray:
    """Return the codes [N,K] that `pack_nibbles` stored."""
    pairs = weight.view(np.uint8)
    return np.stack([pairs & TOP, pairs >> 4], -1).reshape(len(pairs), -1)[:, :k]


def nibble_and_group_nodes(b: Builder) -> tuple[str, list[str]]:
    """Add the nodes that give each weight's code and its group's two bytes, each as INT32 [K,N]."""
    pairs = b("Mod", b("Cast", b("Transpose", "weight", perm=[1, 0]), to=TensorProto.INT32), np.int32(256))
    nibbles = b("Concat", b("Mod", pairs, np.int32(16)), b("Div", pairs, np.int32(16)), axis=1)  # [K/2,2N]
    k = b("Shape", "column_gain")
    codes = b("Slice", b("Reshape", nibbles, b("Concat", [-1], b("Shape", "scale"), axis=0)), [0], k)
    group = b("Div", b("Range", 0, b("Squeeze", k), 1), b("Constant", value_int=Ref("group_size", int)))
    groups = b("Cast", b("Transpose", "groups", perm=[2, 1, 0]), to=TensorProto.INT32)  # [2,G,N]
    return codes, [b("Gather", b("Gather", groups, part), group) for part in (0, 1)]


@dataclass(frozen=True)
class Int4Grid(Grid):
    name, limit, min_opset = "int4", 127.0, 13
    bits, grouped, affine = 4, True, True

    step: Array  # [N,G], from 1 to 17
    base: Array  # [N,G], from -128 to 127 - 15 * step
    group_size: int
    k: int

    @classmethod
    def fit(cls, units: Array, group_size: int = DEFAULT_GROUP_SIZE) -> Self:
        groups = [units[:, start : start + group_size] for start in range(0, units.shape[1], group_size)]
        xp = library_of(units)
        low, high = (xp.stack([extreme(group, 1) for group in groups], 1) for extreme in (xp.amin, xp.amax))
        step = valid_step((high - low) / TOP)
        return cls(step, valid_base((high + low - TOP * step) / 2, step), group_size, units.shape[1])

    @classmethod
    def blank(cls, like: Array, n: int, k: int, group_size: int) -> Self:
        """Return a grid for a rounder that chooses every step and base itself. They lie on the device of `like`."""
        step, base = (beside(like, np.full((n, math.ceil(k / group_size)), x, np.float32)) for x in (1, 0))
        return cls(step, base, group_size, k)

    def nearest(self, units: Array, columns: Columns = EVERY) -> Array:
        step, base = self._by_column(columns, units)
        return ((units - base) / step).round().clip(0, TOP) * step + base

    def store(self, levels: Array) -> tuple[dict[str, np.ndarray], dict[str, int]]:
        step, base = self._by_column(EVERY, levels)
        weight = pack_nibbles((levels - base) / step)
        groups = np.stack([on_host(self.step), on_host(self.base)], -1).astype(np.int8, order="C")
        return {"weight": weight, "groups": groups}, {"group_size": self.group_size}

    @classmethod
    def levels(cls, tensors: Mapping[str, np.ndarray], options: Mapping[str, float]) -> np.ndarray:
        codes = unpack_nibbles(tensors["weight"], k := len(tensors["column_gain"]))
        step, base = (tensors["groups"][..., i].repeat(int(options["group_size"]), 1)[:, :k] for i in (0, 1))
        return (codes.astype(np.int16) * step + base).astype(np.float32)

    @classmethod
    def levels_body(cls, b: Builder) -> str:
        codes, (step, base) = nibble_and_group_nodes(b)
        return b("Cast", b("Add", b("Mul", codes, step), base), to=TensorProto.INT8)

    def _by_column(self, columns: Columns, like: Array) -> list[Array]:
        """Return the step and the base of some columns, laid out `like` the weights that they are to meet."""
        group, parts = np.arange(self.k)[columns] // self.group_size, (self.step, self.base)
        if len(group) and (group == group[0]).all():
            return [part[:, int(group[0]), None] for part in parts]
        if library_of(like) is np and not np.isfortran(like):
            return [part.take(group, 1) for part in parts]
        return [part.T[group].T for part in parts]
