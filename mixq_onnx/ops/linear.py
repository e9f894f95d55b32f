"""The linear layer with outlier columns, for any grid of weights and any rounding of activations:

z = x * column_gain                                   0 in the outlier columns; then rotated, if the op is
y = scale * (round_rows(z) @ levels.T + x[..., outlier_index] @ outlier_weight.T) + bias

fusion.py and heads.py have what it can do before and after that, and dynamic.py the outliers that it can find at run
time.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, Literal, Self

import numpy as np
from onnx import FunctionProto, TensorProto

from mixq_onnx.ops.activations import Rows
from mixq_onnx.ops.builder import Builder
from mixq_onnx.ops.dynamic import DYNAMIC_SCHEMA, spare_columns, spare_nodes
from mixq_onnx.ops.fusion import UNFUSED, Fusion, fusions
from mixq_onnx.ops.heads import layer_schema, transform_heads, transform_nodes
from mixq_onnx.ops.op import Op, Spellings, switch
from mixq_onnx.ops.packed import Packed
from mixq_onnx.ops.rotation import hadamard_nodes, rotate, rotation_nodes, signs
from mixq_onnx.ops.schema import FORMAT_VERSION, SECOND_VERSION, SHORT_FLOAT_TYPE, THIRD_VERSION, TOKENS, Schema, Tensor
from mixq_onnx.ops.schemes import SCHEMES
from mixq_onnx.ops.weights import Grid
from mixq_onnx.support.arrays import Array, beside, library_of, on_host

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


Rounder = Callable[[Array, np.ndarray], tuple[Grid, Array, np.ndarray]]
"""From the weights [N,K] and the outlier weights [N,O], in units of the scale: a grid, levels and outlier weights."""


@dataclass(frozen=True)
class Linear(Op):
    scheme: str
    fusion: Fusion = UNFUSED
    dynamic: bool = field(default=False, kw_only=True)
    """Whether it has spare slots for outliers that are found at run time."""
    rotated: bool = field(default=False, kw_only=True)
    heads: Literal["rope", "normed"] | None = field(default=None, kw_only=True)
    """Whether y is Q, K and V, of which the first two get RoPE, or a norm on each head and then RoPE."""
    counted: bool = field(default=False, kw_only=True)
    """Whether a last input says how many of the rows are tokens. The results for the others may be anything."""

    prefix: ClassVar[str] = "MixQLinear"
    spellings: ClassVar[Spellings] = {
        "scheme": {name: name.upper() for name in SCHEMES},
        "dynamic": switch("Dynamic"),
        "rotated": switch("Rotated"),
        "fusion": {UNFUSED: "", **{fusion: f"_{fusion.name}" for fusion in fusions()}},
        "heads": {None: "", "rope": "Rope", "normed": "NormedRope"},
        "counted": switch("Counted"),
    }

    def __post_init__(self) -> None:
        super().__post_init__()
        # Finding outliers looks at all rows of x together, and needs each column's own weights.
        if self.dynamic and (not self.rows or self.rotated or not self.is_plain):
            raise ValueError("only a plain layer that rounds its activations, and isn't rotated, finds outliers")
        if self.counted and self.fusion.vectors:
            raise ValueError("only a layer that needs no token's sequence can count its tokens")
        follows_a_norm = self.fusion.prologue.is_norm or self.fusion.addend or self.fusion == UNFUSED
        if self.heads and not (self.rows and self.grid.bits == 8 and follows_a_norm and not self.fusion.vectors):
            raise ValueError("only a layer of 8-bit weights and activations, with at most a plain norm, applies RoPE")

    @property
    def grid(self) -> type[Grid]:
        return SCHEMES[self.scheme].grid

    @property
    def rows(self) -> Rows | None:
        """It is None where activations stay float."""
        return SCHEMES[self.scheme].rows

    @property
    def normed(self) -> bool:
        return self.heads == "normed"

    @property
    def is_plain(self) -> bool:
        """Whether it has taken in no norm, activation, Add, RoPE or count of tokens."""
        return self.fusion == UNFUSED and not self.heads and not self.counted

    @property
    def plain(self) -> Self:
        """The same layer without those."""
        return replace(self, fusion=UNFUSED, heads=None, counted=False)

    def with_count(self) -> Self | None:
        return (
            None
            if self.dynamic or self.fusion.vectors or (self.heads and not self.counted)
            else replace(self, counted=True)
        )

    @property
    def min_opset(self) -> int:
        return max(self.grid.min_opset, 13 if self.dynamic or self.heads or self.fusion != UNFUSED else 0)

    @property
    def version(self) -> str:
        own = THIRD_VERSION if self.heads else SECOND_VERSION if self.rotated or self.counted else FORMAT_VERSION
        return max(own, self.fusion.version)

    @cached_property
    def schema(self) -> Schema:
        x, levels = Tensor("x", (TOKENS, self.fusion.input_width)), self.grid.schema()
        inputs = x, levels.inputs[0], *_BESIDE_THE_WEIGHT, *levels.inputs[1:]
        layer = Schema(inputs, (Tensor("y", (TOKENS, "N")),), levels.attributes)
        count = Schema((Tensor("count", (1,), TensorProto.INT32),) if self.counted else ())
        tokens = (TOKENS,) if self.counted else ("B or 1", "S")
        heads = layer_schema(*tokens, normed=self.normed) if self.heads else Schema()
        return layer + (DYNAMIC_SCHEMA if self.dynamic else Schema()) + self.fusion.schema + heads + count

    @cached_property
    def token_inputs(self) -> tuple[str, ...]:
        """With vectors for each sequence or RoPE's tables, a token's result depends on where its row lies."""
        return () if self.fusion.vectors or self.heads else super().token_inputs

    @cached_property
    def per_channel(self) -> tuple[str, ...]:
        """The initializers that have a row for each output channel. Layers that are merged must agree on the others."""
        return tuple(name for name in self.stored if self.tensors[name].shape[0] == "N")

    def pack(
        self,
        weight: Array,
        bias: np.ndarray | None,
        outliers: np.ndarray,
        dtype: np.dtype,
        *,
        gain: np.ndarray | float = 1.0,
        mean: np.ndarray | None = None,
        rounder: Rounder | None = None,
        grid_options: Mapping[str, int] | None = None,
    ) -> Packed:
        """`weight` is [N,K] in fp32, and may be on a GPU if the rounder takes that.

        `gain`, above 0 and up to 1 for each column, moves range from the activations into the weights. With the `mean`
        input, the bias takes off the error that rounding the weights gives for it. Without a `rounder`, each weight
        gets the nearest level of a grid with these options.
        """
        (n, k), dtype = weight.shape, np.dtype(dtype)
        column_gain = np.broadcast_to(gain * signs(k) if self.rotated else gain, k).astype(dtype)
        units, kept = weight / beside(weight, column_gain.astype(np.float32)), on_host(weight[:, outliers])
        units[:, outliers] = column_gain[outliers] = 0
        units = rotate(units) if self.rotated else units
        scale = np.maximum(on_host(row_peaks(units)) / np.float32(self.grid.limit), row_peaks(kept) / _LARGEST_OUTLIER)
        scale = np.maximum(scale, np.finfo(np.float32).tiny).astype(np.float32)
        units /= beside(units, scale[:, None])
        kept = kept / scale[:, None]
        if rounder:
            grid, levels, kept = rounder(units, kept)
        else:
            levels = (grid := self.grid.fit(units, **grid_options or {})).nearest(units)
        bias = np.zeros(n, np.float32) if bias is None else bias.astype(np.float32)
        if mean is not None:
            z = mean * column_gain.astype(np.float32)
            rounded = on_host(levels @ beside(levels, rotate(z) if self.rotated else z)) + kept @ mean[outliers]
            bias += on_host(weight @ beside(weight, mean)) - scale * rounded
        arrays, options = grid.store(levels)
        arrays |= {
            "scale": scale,
            "column_gain": column_gain,
            "outlier_index": np.asarray(outliers, np.int32),
            "outlier_weight": kept.astype(np.float16 if dtype == np.float32 else dtype, order="C"),
            "bias": bias,
        }
        return Packed({name: arrays[name] for name in self.plain.stored}, options)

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
        wide = {name: array.astype(np.float64) for name, array in inputs.items()}
        values = self.fusion.before(wide, packed)
        result = self.reference(values["transformed"], packed, weight_only=weight_only)
        values["y"] = self.with_heads(self.fusion.after(result, wide, packed), wide, packed.options)
        return {name: values[name].astype(np.float64) for name in self.outputs}

    def with_heads(self, y: np.ndarray, inputs: Mapping[str, np.ndarray], options: Mapping[str, float]) -> np.ndarray:
        """Return y after what the op does to its heads, if anything."""
        if not self.heads:
            return y
        norm = {"gamma": inputs["head_gamma"]} if self.normed else {}
        tensors = {"qkv": y, "cos": inputs["cos"], "sin": inputs["sin"], **norm}
        return transform_heads(tensors, {**options, "epsilon": options.get("head_epsilon", 0)})

    def heads_body(self, b: Builder, y: str) -> str:
        """Add the nodes for that, from and to the node's float type."""
        gamma = "head_gamma" if self.normed else None
        return b.narrow(transform_nodes(b, y, gamma, rope=True, epsilon="head_epsilon")) if self.heads else y

    def function(self, opset: int) -> FunctionProto:
        b, fusion, values = Builder(opset), self.fusion, {}
        if fusion != UNFUSED:
            values["sum"] = fusion.sum_body(b) if fusion.addend else b.narrow(b.fp32("x"))
            values["transformed"] = fusion.transformed_body(b, values["sum"])
        y = fusion.after_body(b, self.layer_body(b, b.fp32(values.get("transformed", "x"))))
        values["y"] = self.heads_body(b, y)
        return self._function_of(b, [values[name] for name in self.outputs])

    def layer_body(self, b: Builder, x: str) -> str:
        """Add the nodes for `reference`, in fp32. They read the stored tensors by the schema's names."""
        z = b("Mul", x, b.fp32("column_gain"))
        if self.rotated:
            leading = b("Slice", b("Shape", z), [0], [-1])
            z = rotation_nodes(b, z, b("Shape", "column_gain"), leading, hadamard_nodes(b))
        product = self._product_body(b, z, self.grid.levels_body(b))
        kept = b("Transpose", b.fp32("outlier_weight"), perm=[1, 0])
        total = b("Add", product, b("MatMul", b("Gather", x, "outlier_index", axis=-1), kept))
        return b("Add", b("Mul", total, "scale"), "bias")

    def _product(self, z: np.ndarray, levels: np.ndarray, packed: Packed) -> np.ndarray:
        found = spare_columns(z, packed.options) if self.dynamic else np.arange(0)
        rest = z.copy()
        rest[..., found] = 0
        codes, scale = self.rows.quantize(rest) if self.rows else (rest, 1.0)
        return codes @ levels.T * scale + z[..., found] @ levels[:, found].T

    def _product_body(self, b: Builder, z: str, levels: str) -> str:
        if not self.rows:
            return b("MatMul", z, b.fp32(levels))
        if not self.dynamic:
            return self.rows.product(b, z, levels)
        rest, spared = spare_nodes(b, z, levels)
        return b("Add", self.rows.product(b, rest, levels), spared)


def row_peaks(rows: Array) -> Array:
    """Return each row's largest magnitude."""
    if library_of(rows) is not np:
        return rows.abs().amax(1)
    return np.maximum(rows.max(1, initial=0), -rows.min(1, initial=0))
