"""The base of the ops at a model's end, which may give their result in fp32 and so spare a Cast."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from onnx import TensorProto

from mixq_onnx.ops.builder import Builder
from mixq_onnx.ops.lowered import LoweredOp
from mixq_onnx.ops.schema import Tensor

Results = Literal["y", "wide", "both"]
RESULTS: dict[Results, str] = {"y": "", "wide": "ToFp32", "both": "AlsoToFp32"}


@dataclass(frozen=True, kw_only=True)
class WideningOp(LoweredOp):
    """It computes in fp32. Its output `y` is that result in the node's type, and `wide` is the result as it is."""

    results: Results = "y"

    def _results_of(self, shape: tuple[str, ...]) -> tuple[Tensor, ...]:
        both = Tensor("y", shape), Tensor("wide", shape, TensorProto.FLOAT)
        return tuple(tensor for tensor in both if self.results in (tensor.name, "both"))

    def _as_arrays(self, result: np.ndarray) -> dict[str, np.ndarray]:
        return dict.fromkeys(self.outputs, result)

    def _as_values(self, b: Builder, result: str) -> list[str]:
        return [b.narrow(result) if name == "y" else result for name in self.outputs]
