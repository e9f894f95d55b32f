"""The choice of a token's experts from its router's logits: those with the `top_k` highest, and of equals the first.

shares = softmax(logits) or sigmoid(logits), at the chosen experts; if normalized, divided by their sum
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

MOST_EXPERTS, MOST_CHOSEN = 1024, 32
"""One warp holds a token's logits, and each of its threads one choice."""


@dataclass(frozen=True)
class Route(LoweredOp):
    scoring: Literal["Softmax", "Sigmoid"]
    normalized: bool = False

    prefix: ClassVar[str] = "MixQRoute"
    spellings: ClassVar[Spellings] = {
        "scoring": {name: name for name in ("Softmax", "Sigmoid")},
        "normalized": switch("Normalized"),
    }

    @property
    def schema(self) -> Schema:
        outputs = Tensor("shares", (TOKENS, "top_k")), Tensor("ids", (TOKENS, "top_k"), TensorProto.INT64)
        return Schema((Tensor("logits", (TOKENS, "experts")),), outputs, (("experts", int), ("top_k", int)))

    def fixed_sizes(self, options: Mapping[str, Any]) -> dict[str, int]:
        return {name: options[name] for name in self.options}

    def reference(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        logits = inputs["logits"].astype(np.float64)
        ids = np.argsort(-logits, kind="stable")[..., : inputs["top_k"]]
        powers = np.exp(logits - logits.max(-1, keepdims=True))
        scores = powers / powers.sum(-1, keepdims=True) if self.scoring == "Softmax" else 1 / (1 + np.exp(-logits))
        shares = np.take_along_axis(scores, ids, -1)
        return {"shares": shares / shares.sum(-1, keepdims=True) if self.normalized else shares, "ids": ids}

    def lower(self, b: Builder, inputs: Sequence[str]) -> Sequence[str]:
        logits, top_k = b.fp32(inputs[0]), b("Reshape", b("Constant", value_int=Ref("top_k", int)), [1])
        _, ids = b.several(2, "TopK", logits, top_k)
        shares = b("GatherElements", b(self.scoring, logits), ids, axis=-1)
        return b.narrow(b("Div", shares, b("ReduceSum", shares, [-1])) if self.normalized else shares), ids
