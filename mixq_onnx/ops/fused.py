"""A linear layer together with its neighbours, which TensorRT can't fuse across a plugin:

    sum = x + addend
    transformed = prologue(sum)
    y = layer(transformed) + residual

Each of the three is rounded to the layer's float type. `addend` has the shape of x, and `residual` that of y.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from mixq_onnx.ops.builder import Builder
from mixq_onnx.ops.linear import Linear, Packed
from mixq_onnx.ops.prologues import ACTIVATIONS, LAYER_NORM, PLAIN, RMS_NORM, Prologue
from mixq_onnx.ops.schema import TOKENS, Schema, Tensor


@dataclass(frozen=True)
class Fusion:
    prologue: Prologue = PLAIN
    addend: bool = False
    emits: Literal["sum", "transformed"] | None = None
    """A second output, for a value that the rest of the graph reads too."""
    residual: bool = False

    @property
    def name(self) -> str:
        emits = f"Emits{self.emits.title()}" if self.emits else ""
        return f"{'Add' if self.addend else ''}{self.prologue.name}{emits}{'Residual' if self.residual else ''}"


UNFUSED = Fusion()
FUSIONS: tuple[Fusion, ...] = (
    *(Fusion(norm, addend) for norm in (RMS_NORM, LAYER_NORM) for addend in (False, True)),
    *(Fusion(norm, addend, "transformed") for norm in (RMS_NORM, LAYER_NORM) for addend in (False, True)),
    *(Fusion(norm, True, "sum") for norm in (RMS_NORM, LAYER_NORM)),
    *(Fusion(activation, residual=residual) for activation in ACTIVATIONS for residual in (False, True)),
    Fusion(residual=True),
)


@dataclass(frozen=True)
class FusedLinear(Linear):
    """Its Packed is that of the plain op, with the prologue's arrays and options added."""

    fusion: Fusion

    @property
    def min_opset(self) -> int:
        return max(super().min_opset, 13)

    @property
    def version(self) -> str:
        return max(super().version, self.fusion.prologue.version)

    def _uncounted_schema(self) -> Schema:
        plain, fusion = super()._uncounted_schema(), self.fusion
        x = Tensor("x", (TOKENS, "2K" if fusion.prologue.width == 2 else "K"))
        inputs = [x, *plain.inputs[1:], *(Tensor(name, ("K",), stored=True) for name in fusion.prologue.stored)]
        inputs += [Tensor("addend", (TOKENS, "K"))] if fusion.addend else []
        inputs += [Tensor("residual", (TOKENS, "N"))] if fusion.residual else []
        emitted = (Tensor(fusion.emits, (TOKENS, "K")),) if fusion.emits else ()
        attributes = tuple((name, float) for name in fusion.prologue.options)
        return Schema(tuple(inputs), plain.outputs + emitted, plain.attributes + attributes)

    def evaluate(
        self, inputs: dict[str, np.ndarray], packed: Packed, *, weight_only: bool = False
    ) -> dict[str, np.ndarray]:
        wide = {name: array.astype(np.float64) for name, array in inputs.items()}
        total = (wide["x"] + wide.get("addend", 0)).astype(packed.dtype)
        transformed = self.fusion.prologue.reference(total.astype(np.float64), packed).astype(packed.dtype)
        y = self.reference(transformed, packed, weight_only=weight_only) + wide.get("residual", 0)
        values = {"y": y, "sum": total.astype(np.float64), "transformed": transformed.astype(np.float64)}
        return {name: values[name] for name in self.outputs}

    def _body(self, b: Builder) -> list[str]:
        fusion, x = self.fusion, b.fp32("x")
        values = {"sum": b.narrow(b("Add", x, b.fp32("addend")) if fusion.addend else x)}
        values["transformed"] = b.narrow(fusion.prologue.body(b, b.fp32(values["sum"])))
        y = self._layer_body(b, b.fp32(values["transformed"]))
        values["y"] = b.narrow(b("Add", y, b.fp32("residual")) if fusion.residual else y)
        return [values[name] for name in self.outputs]


def fusion_of(op: Linear) -> Fusion:
    return op.fusion if isinstance(op, FusedLinear) else UNFUSED
