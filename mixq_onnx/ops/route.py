"""The choice of a token's experts from its router's logits: those with the `top_k` highest, and of equals the first.

scores = softmax(logits) or sigmoid(logits)
shares = the scores of the chosen experts; if normalized, divided by their sum; if scaled, times `factor`

A corrected router chooses by scores + correction instead. Its experts are `groups` equal runs, and it chooses only
within the `top_groups` whose two highest have the highest sum. It divides by max(sum + `epsilon`, `least_sum`).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from onnx import TensorProto

from mixq_onnx.ops.builder import Builder, Ref
from mixq_onnx.ops.lowered import LoweredOp
from mixq_onnx.ops.op import Spellings, switch
from mixq_onnx.ops.schema import TOKENS, Schema, Tensor

MOST_EXPERTS, MOST_CHOSEN, MOST_GROUPS = 1024, 32, 32
"""One warp holds a token's logits, and each of its threads one choice and one group."""

_CORRECTION = Schema(
    (Tensor("correction", ("experts",), TensorProto.FLOAT, stored=True),),
    attributes=(("groups", int), ("top_groups", int), ("epsilon", float), ("least_sum", float)),
)


@dataclass(frozen=True)
class Route(LoweredOp):
    scoring: Literal["Softmax", "Sigmoid"]
    normalized: bool = False
    scaled: bool = False
    corrected: bool = False

    prefix: ClassVar[str] = "MixQRoute"
    spellings: ClassVar[Spellings] = {
        "scoring": {name: name for name in ("Softmax", "Sigmoid")},
        "corrected": switch("Corrected"),
        "normalized": switch("Normalized"),
        "scaled": switch("Scaled"),
    }

    @property
    def schema(self) -> Schema:
        outputs = Tensor("shares", (TOKENS, "top_k")), Tensor("ids", (TOKENS, "top_k"), TensorProto.INT64)
        options = ("experts", int), ("top_k", int), *[("factor", float)] * self.scaled
        plain = Schema((Tensor("logits", (TOKENS, "experts")),), outputs, options)
        return plain + _CORRECTION if self.corrected else plain

    def fixed_sizes(self, options: Mapping[str, Any]) -> dict[str, int]:
        return {name: options[name] for name in ("experts", "top_k")}

    def reference(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        logits = inputs["logits"].astype(np.float64)
        powers = np.exp(logits - logits.max(-1, keepdims=True))
        scores = powers / powers.sum(-1, keepdims=True) if self.scoring == "Softmax" else 1 / (1 + np.exp(-logits))
        merits = _in_best_groups(scores + inputs["correction"], inputs) if self.corrected else logits
        shares = np.take_along_axis(scores, ids := _highest(merits, inputs["top_k"]), -1)
        if self.normalized:
            total = shares.sum(-1, keepdims=True)
            shares = shares / (np.maximum(total + inputs["epsilon"], inputs["least_sum"]) if self.corrected else total)
        return {"shares": shares * inputs["factor"] if self.scaled else shares, "ids": ids}

    def lower(self, b: Builder, inputs: Sequence[str]) -> Sequence[str]:
        scores = b(self.scoring, logits := b.fp32(inputs[0]))
        merits = _mask_groups(b, b("Add", scores, inputs[1])) if self.corrected else logits
        _, ids = b.several(2, "TopK", merits, _count(b, "top_k"))
        shares = b("GatherElements", scores, ids, axis=-1)
        if self.normalized:
            total = b("ReduceSum", shares, [-1])
            if self.corrected:
                total = b("Max", b("Add", total, _number(b, "epsilon")), _number(b, "least_sum"))
            shares = b("Div", shares, total)
        return b.narrow(b("Mul", shares, _number(b, "factor")) if self.scaled else shares), ids


def _highest(values: np.ndarray, count: int) -> np.ndarray:
    return np.argsort(-values, kind="stable")[..., :count]


def _in_best_groups(merits: np.ndarray, options: Mapping[str, Any]) -> np.ndarray:
    """Return the merits, with minus infinity for the experts of the other groups."""
    grouped = merits.reshape(*merits.shape[:-1], options["groups"], merits.shape[-1] // options["groups"])
    is_kept = np.zeros(grouped.shape[:-1], bool)
    np.put_along_axis(is_kept, _highest(np.sort(grouped)[..., -2:].sum(-1), options["top_groups"]), True, -1)
    return np.where(is_kept[..., None], grouped, -np.inf).reshape(merits.shape)


def _mask_groups(b: Builder, merits: str) -> str:
    """Add the nodes that do as `_in_best_groups` does."""
    groups = _count(b, "groups")
    grouped = b("Reshape", merits, b("Concat", [-1], groups, b("Div", _count(b, "experts"), groups), axis=0))
    two_best, _ = b.several(2, "TopK", grouped, [2])
    by_group = b("ReduceSum", two_best, [-1])
    _, best = b.several(2, "TopK", by_group, _count(b, "top_groups"), axis=1)
    barred, allowed = (b("Expand", np.float32(x), b("Shape", like)) for x, like in ((-np.inf, by_group), (0, best)))
    return b("Reshape", b("Add", grouped, b("ScatterElements", barred, best, allowed, axis=1)), b("Shape", merits))


def _count(b: Builder, attribute: str) -> str:
    return b("Reshape", b("Constant", value_int=Ref(attribute, int)), [1])


def _number(b: Builder, attribute: str) -> str:
    return b("Constant", value_float=Ref(attribute, float))
