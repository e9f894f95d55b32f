"""The neighbours that a linear layer can take in, which TensorRT can't fuse across a plugin:

    sum = x + rms_norm(addend)
    transformed = concat(lead, prologue(sum))
    y = gate * layer(transformed) + residual

Each of the three is rounded to the layer's float type. `addend` has the shape of x, and `residual` that of y. `lead`
holds the layer's first columns, as where attention and an MLP run side by side and share their last layer.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from mixq_onnx.ops import prologues
from mixq_onnx.ops.builder import Builder
from mixq_onnx.ops.packed import Packed
from mixq_onnx.ops.prologues import ACTIVATIONS, NORMS, PLAIN, Prologue
from mixq_onnx.ops.schema import FORMAT_VERSION, THIRD_VERSION, TOKENS, Schema, Tensor
from mixq_onnx.ops.vectors import GATE, Vectors

_ADDEND_NORM = Schema((Tensor("addend_gamma", ("K",), stored=True),), attributes=(("addend_epsilon", float),))
_LEAD = Schema((Tensor("lead", (TOKENS, "lead_width")),), attributes=(("lead_width", int),))


@dataclass(frozen=True)
class Fusion:
    prologue: Prologue = PLAIN
    addend: bool = False
    emits: Literal["sum", "transformed"] | None = None
    """A second output, for a value that the rest of the graph reads too."""
    residual: bool = False
    normed_addend: bool = field(default=False, kw_only=True)
    """Whether the addend gets an RMSNorm first, as a sublayer's result does in Gemma 2 and OLMo 2."""
    lead: bool = field(default=False, kw_only=True)
    gate: bool = field(default=False, kw_only=True)
    """Whether each sequence has factors for the layer's result, as in adaLN."""

    @property
    def name(self) -> str:
        before = "Normed" * self.normed_addend + "Add" * self.addend + "Lead" * self.lead
        emits = f"Emits{self.emits.title()}" if self.emits else ""
        return before + self.prologue.name + emits + "Gated" * self.gate + "Residual" * self.residual

    @property
    def version(self) -> str:
        is_new = self.normed_addend or self.lead or self.gate
        return max(self.prologue.version, THIRD_VERSION if is_new else FORMAT_VERSION)

    @property
    def changes_input(self) -> bool:
        """Whether the layer reads anything other than x itself."""
        return self.prologue is not PLAIN or self.addend

    @property
    def without_epilogue(self) -> "Fusion":
        """The same without what comes after the layer."""
        return replace(self, residual=False, gate=False)

    @property
    def vectors(self) -> tuple[Vectors, ...]:
        """The inputs that have a row for each sequence."""
        return tuple(filter(None, [self.prologue.vectors, GATE if self.gate else None]))

    @property
    def input_width(self) -> str:
        """The size that counts the columns of x."""
        return "2K" if self.prologue.is_gated else "K-lead_width" if self.lead else "K"

    @property
    def schema(self) -> Schema:
        """What it adds to the layer's own tensors and attributes."""
        stored = tuple(Tensor(name, ("K",), stored=True) for name in self.prologue.stored)
        emitted = (Tensor(self.emits, (TOKENS, "K")),) if self.emits else ()
        parts = [_ADDEND_NORM] * self.normed_addend + [Schema((Tensor("addend", (TOKENS, "K")),))] * self.addend
        parts += [_LEAD] * self.lead + [Schema((Tensor("residual", (TOKENS, "N")),))] * self.residual
        parts += [vectors.schema for vectors in self.vectors]
        return sum(parts, Schema(stored, emitted, tuple((name, float) for name in self.prologue.options)))

    def before(self, inputs: dict[str, np.ndarray], packed: Packed) -> dict[str, np.ndarray]:
        """Return `sum` and `transformed`, from the node's inputs in float64."""
        addend = inputs.get("addend", np.zeros(()))
        if self.normed_addend:
            addend = prologues.rms_normalized(addend, packed.options["addend_epsilon"])
            addend *= packed.arrays["addend_gamma"].astype(np.float64)
        total = (inputs["x"] + addend).astype(packed.dtype)
        with_inputs = replace(packed, arrays={**packed.arrays, **inputs})
        transformed = self.prologue.reference(total.astype(np.float64), with_inputs)
        transformed = np.concatenate([inputs["lead"], transformed], -1) if self.lead else transformed
        return {"sum": total, "transformed": transformed.astype(packed.dtype)}

    def after(self, result: np.ndarray, inputs: dict[str, np.ndarray], packed: Packed) -> np.ndarray:
        """Return y, from the layer's result and the node's inputs in float64."""
        (gate,) = GATE.read(inputs["gate"], packed.options, result.shape) if self.gate else (1,)
        return gate * result + inputs.get("residual", 0)

    def sum_body(self, b: Builder) -> str:
        """Add the nodes for the sum of x and an addend, in the node's float type."""
        addend = b.fp32("addend")
        if self.normed_addend:
            addend = b("Mul", prologues.rms_normalized_nodes(b, addend, "addend_epsilon"), b.fp32("addend_gamma"))
        return b.narrow(b("Add", b.fp32("x"), addend))

    def transformed_body(self, b: Builder, total: str) -> str:
        """Add the nodes from that sum, or from x, to the layer's input, in the node's float type."""
        transformed = self.prologue.body(b, b.fp32(total))
        return b.narrow(b("Concat", b.fp32("lead"), transformed, axis=-1) if self.lead else transformed)

    def after_body(self, b: Builder, result: str) -> str:
        """Add the nodes from the layer's result in fp32 to y, in the node's float type."""
        result = b("Mul", result, *GATE.nodes(b)) if self.gate else result
        return b.narrow(b("Add", result, b.fp32("residual")) if self.residual else result)


UNFUSED = Fusion()


def fusions() -> Iterator[Fusion]:
    """Yield what a layer can take in. A plain addend goes only with a norm, and a residual only without either."""
    for norm in NORMS:
        yield from (Fusion(norm, addend, emits) for emits in (None, "transformed") for addend in (False, True))
        yield Fusion(norm, True, "sum")
    yield Fusion(prologues.ADA_LAYER_NORM)
    # These always emit their sum, since all but a model's last block need it.
    yield from (Fusion(norm, True, "sum", normed_addend=True) for norm in (prologues.RMS_NORM, PLAIN))
    with_lead = [Fusion(activation, lead=True) for activation in (prologues.GELU, prologues.GELU_TANH)]
    yield from (activations := [*map(Fusion, ACTIVATIONS), *with_lead])
    yield from (replace(each, residual=True, gate=gate) for each in (UNFUSED, *activations) for gate in (False, True))
