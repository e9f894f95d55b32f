"""A mixture of experts. Each token goes to a few experts, and gets the weighted sum of their results:

y[t] = sum over j of shares[t, j] * down[e](activation(up[e](x[t])))        where e = ids[t, j] modulo E

Each `up` and `down` is a layer of linear.py, and the node stores their tensors stacked by expert. The router, which
gives `ids` and `shares`, stays outside.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from onnx import FunctionProto, TensorProto, ValueInfoProto, helper

from mixq_onnx.ops.builder import Builder, Names
from mixq_onnx.ops.linear import Linear, layer_sizes
from mixq_onnx.ops.op import Op, Spellings, switch
from mixq_onnx.ops.packed import Packed
from mixq_onnx.ops.prologues import EXPERT_ACTIVATIONS, Prologue
from mixq_onnx.ops.schema import THIRD_VERSION, TOKENS, Schema, Tensor
from mixq_onnx.ops.schemes import SCHEMES

UP, DOWN = SIDES = ("up", "down")
"""An expert's two layers."""
EXPERT_SCHEMES = tuple(name for name, scheme in SCHEMES.items() if not scheme.grid.is_fp8())
"""ONNX's Gather, with which the function picks an expert, takes no FP8."""


@dataclass(frozen=True)
class Experts(Op):
    scheme: str
    activation: str
    rotated: bool = field(default=False, kw_only=True)

    prefix: ClassVar[str] = "MixQExperts"
    spellings: ClassVar[Spellings] = {
        "scheme": {name: name.upper() for name in EXPERT_SCHEMES},
        "rotated": switch("Rotated"),
        "activation": {name: f"_{name}" for name in EXPERT_ACTIVATIONS},
    }
    version: ClassVar[str] = THIRD_VERSION
    min_opset: ClassVar[int] = 13

    @property
    def layer(self) -> Linear:
        """The op of any one of its layers."""
        return Linear(self.scheme, rotated=self.rotated)

    @property
    def prologue(self) -> Prologue:
        return EXPERT_ACTIVATIONS[self.activation]

    @cached_property
    def schema(self) -> Schema:
        x, y = (Tensor(name, (TOKENS, "H")) for name in "xy")
        routing = Tensor("ids", (TOKENS, "top_k"), TensorProto.INT64), Tensor("shares", (TOKENS, "top_k"))
        stacks = (_stacked(self.layer.tensors[role], side) for side in SIDES for role in self.layer.stored)
        options = ("top_k", int), *self.layer.schema.attributes, *((name, float) for name in self.prologue.options)
        return Schema((x, *routing, *stacks), (y,), options)

    def sizes(self, experts: int, hidden: int, inner: int, outliers: Mapping[str, int], group: int) -> dict[str, int]:
        """Return the sizes that the stored tensors' shapes name. `outliers` has the count for each side."""
        shapes = {UP: (self.prologue.width * inner, hidden), DOWN: (hidden, inner)}
        by_side = {side: layer_sizes(*shapes[side], outliers[side], group) for side in SIDES}
        named = {f"{side} {axis}": size for side in SIDES for axis, size in by_side[side].items()}
        return {"E": experts, "H": hidden, **named}

    def layer_of(self, packed: Packed, side: str, expert: int) -> Packed:
        """Return what one layer would store as a node of its own."""
        return Packed({role: packed.arrays[f"{side}_{role}"][expert] for role in self.layer.stored}, packed.options)

    def reference(
        self, x: np.ndarray, ids: np.ndarray, shares: np.ndarray, packed: Packed, *, weight_only: bool = False
    ) -> np.ndarray:
        """Return y in float64. The results of both layers and of the activation are rounded to the node's type."""
        gains = packed.arrays["up_column_gain"]
        rows, picks = x.reshape(-1, x.shape[-1]), ids.reshape(-1, ids.shape[-1]) % len(gains)
        results = np.zeros((*picks.shape, x.shape[-1]))
        for expert in np.unique(picks):
            up, down = (self.layer_of(packed, side, expert) for side in SIDES)
            tokens, slots = np.nonzero(picks == expert)
            inner = self.layer.reference(rows[tokens], up, weight_only=weight_only).astype(gains.dtype)
            inner = self.prologue.reference(inner.astype(np.float64), packed).astype(gains.dtype)
            results[tokens, slots] = self.layer.reference(inner, down, weight_only=weight_only).astype(gains.dtype)
        return np.einsum("tjh,tj->th", results, shares.reshape(picks.shape).astype(np.float64)).reshape(x.shape)

    def function(self, opset: int) -> FunctionProto:
        """A Loop takes one step for each expert that has tokens, and fills in their rows of the results."""
        names = Names()
        b, step = Builder(opset, names), Builder(opset, names)
        pairs = Pairs(b, b.fp32("x"), "ids", b("Gather", b("Shape", "up_scale"), 0))
        used = b("Unique", pairs.experts)
        expert = step("Gather", used, "step")
        own, rows = pairs.of_expert(step, expert)
        inner = step.fp32(step.narrow(self.prologue.body(step, self._layer_body(step, UP, expert, rows))))
        filled = step("ScatterND", "so_far", step("Unsqueeze", own, [1]), self._layer_body(step, DOWN, expert, inner))
        inputs = [_value("step", TensorProto.INT64), _value("go", TensorProto.BOOL), _value("so_far", rank=2)]
        outputs = [_value(step("Identity", "go"), TensorProto.BOOL), _value(filled, rank=2)]
        zeros = b("ConstantOfShape", b("Concat", b("Shape", pairs.experts), pairs.width, axis=0))
        results = b("Loop", b("Size", used), "", zeros, body=helper.make_graph(step.nodes, "expert", inputs, outputs))
        return self._function_of(b, [b.narrow(pairs.weighted_sum(b, results, b.fp32("shares")))])

    def _layer_body(self, b: Builder, side: str, expert: str, rows: str) -> str:
        tensors = {role: b("Gather", f"{side}_{role}", expert) for role in self.layer.stored}
        first = len(b.nodes)
        y = self.layer.layer_body(b, rows)
        b.rename(tensors, first)
        return b.fp32(b.narrow(y))


class Pairs:
    """This adds the nodes that hand tokens to experts and sum their results. A pair is a token with one of its ids."""

    def __init__(self, b: Builder, x: str, ids: str, experts: int | str) -> None:
        self._x, self._top_k = x, b("Slice", b("Shape", ids), [-1], [np.iinfo(np.int64).max])
        self.width = b("Slice", b("Shape", x), [-1], [np.iinfo(np.int64).max])
        self._rows = b("Reshape", x, b("Concat", [-1], self.width, axis=0))
        self.experts = b("Mod", b("Reshape", ids, [-1]), experts)
        """Each pair's expert."""

    def of_expert(self, b: Builder, expert: int | str) -> tuple[str, str]:
        """Return the numbers of one expert's pairs, and their rows of x."""
        own = b("Squeeze", b("NonZero", b("Equal", self.experts, expert)), [0])
        return own, b("Gather", self._rows, b("Div", own, self._top_k))

    def weighted_sum(self, b: Builder, results: str, shares: str) -> str:
        """Return y, from a row of results for each pair."""
        weighted = b("Mul", results, b("Reshape", shares, [-1, 1]))
        by_token = b("Reshape", weighted, b("Concat", [-1], self._top_k, self.width, axis=0))
        total = b("ReduceSum", by_token, [1], keepdims=0)
        return b("Reshape", total, b("Shape", self._x), **{"allowzero": 1} if b.opset >= 14 else {})


def _stacked(tensor: Tensor, side: str) -> Tensor:
    axes = (f"{side} {axis}" if isinstance(axis, str) else axis for axis in tensor.shape)
    return replace(tensor, name=f"{side}_{tensor.name}", shape=("E", *axes))


def _value(name: str, element_type: int = TensorProto.FLOAT, rank: int = 0) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, element_type, [None] * rank)
