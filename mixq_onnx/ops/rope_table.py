"""One of RoPE's two tables: y [B,S,K] = cos(positions [B,S] * frequencies [K]) * gain [K], or the same with sin."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from onnx import TensorProto

from mixq_onnx.ops.builder import Builder
from mixq_onnx.ops.op import Spellings
from mixq_onnx.ops.results import RESULTS, WideningOp
from mixq_onnx.ops.schema import Schema, Tensor


@dataclass(frozen=True)
class RopeTable(WideningOp):
    wave: str
    """The standard op that it applies."""

    prefix: ClassVar[str] = "MixQRopeTable"
    spellings: ClassVar[Spellings] = {"wave": {"Cos": "Cos", "Sin": "Sin"}, "results": RESULTS}

    @property
    def schema(self) -> Schema:
        stored = (Tensor(name, ("K",), TensorProto.FLOAT, stored=True) for name in ("frequencies", "gain"))
        inputs = Tensor("positions", ("B", "S"), TensorProto.INT64), *stored
        return Schema(inputs, self._results_of(("B", "S", "K")), (("width", int),))

    def reference(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        angles = inputs["positions"][..., None].astype(np.float32) * inputs["frequencies"]
        return self._as_arrays((np.cos if self.wave == "Cos" else np.sin)(angles.astype(np.float64)) * inputs["gain"])

    def lower(self, b: Builder, inputs: Sequence[str]) -> Sequence[str]:
        positions, frequencies, gain = inputs
        angles = b("Mul", b("Unsqueeze", b.fp32(positions), [2]), frequencies)
        return self._as_values(b, b("Mul", b(self.wave, angles), gain))
