"""A norm over the last axis that no layer takes in, such as a model's last.

Layer   (x - mean) / sqrt(variance + epsilon) * gamma + beta
Rms     x / sqrt(mean of x² + epsilon) * gamma + beta
Unit    x / max(length of x, epsilon) * gamma + beta
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import numpy as np
from onnx import TensorProto

from mixq_onnx.ops.builder import Builder, Ref
from mixq_onnx.ops.op import Spellings
from mixq_onnx.ops.prologues import rms_normalized, rms_normalized_nodes
from mixq_onnx.ops.results import RESULTS, WideningOp
from mixq_onnx.ops.schema import TOKENS, Schema, Tensor

WIDEST = 1 << 15
"""The kernel keeps a row in one block's registers."""

NormKind = Literal["layer", "rms", "unit"]


@dataclass(frozen=True)
class Norm(WideningOp):
    kind: NormKind

    prefix: ClassVar[str] = "MixQNorm"
    spellings: ClassVar[Spellings] = {"kind": {"layer": "Layer", "rms": "Rms", "unit": "Unit"}, "results": RESULTS}

    @property
    def schema(self) -> Schema:
        stored = (Tensor(name, ("K",), TensorProto.FLOAT, stored=True) for name in ("gamma", "beta"))
        options = ("width", int), ("epsilon", float)
        return Schema((Tensor("x", (TOKENS, "K")), *stored), self._results_of((TOKENS, "K")), options)

    def with_count(self) -> Self:
        return self

    def reference(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        x, epsilon = inputs["x"].astype(np.float64), inputs["epsilon"]
        if self.kind == "unit":
            x = x / np.maximum(np.linalg.norm(x, axis=-1, keepdims=True), epsilon)
        else:
            x = rms_normalized(x - x.mean(-1, keepdims=True) if self.kind == "layer" else x, epsilon)
        return self._as_arrays(x * inputs["gamma"] + inputs["beta"])

    def lower(self, b: Builder, inputs: Sequence[str]) -> Sequence[str]:
        x, gamma, beta = b.fp32(inputs[0]), *inputs[1:]
        if self.kind == "unit":
            x = b("Div", x, b("Max", b.reduce("ReduceL2", x, -1), b("Constant", value_float=Ref("epsilon", float))))
        else:
            x = rms_normalized_nodes(b, b("Sub", x, b.reduce("ReduceMean", x, -1)) if self.kind == "layer" else x)
        return self._as_values(b, b("Add", b("Mul", x, gamma), beta))
