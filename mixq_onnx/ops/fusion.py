"""The neighbours that a linear layer can take in, which TensorRT can't fuse across a plugin:

    sum = x + addend
    transformed = prologue(sum)
    y = layer(transformed) + residual

Each of the three is rounded to the layer's float type. `addend` has the shape of x, and `residual` that of y.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from mixq_onnx.ops.prologues import ACTIVATIONS, NORMS, PLAIN, Prologue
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

    @property
    def schema(self) -> Schema:
        """What it adds to the layer's own tensors and attributes."""
        inputs = [Tensor(name, ("K",), stored=True) for name in self.prologue.stored]
        inputs += [Tensor("addend", (TOKENS, "K"))] if self.addend else []
        inputs += [Tensor("residual", (TOKENS, "N"))] if self.residual else []
        emitted = (Tensor(self.emits, (TOKENS, "K")),) if self.emits else ()
        return Schema(tuple(inputs), emitted, tuple((name, float) for name in self.prologue.options))


UNFUSED = Fusion()


def fusions() -> Iterator[Fusion]:
    """Yield what a layer can take in. An addend goes only with a norm, and a residual only without one."""
    for norm in NORMS:
        yield from (Fusion(norm, addend, emits) for emits in (None, "transformed") for addend in (False, True))
        yield Fusion(norm, True, "sum")
    yield from (Fusion(activation, residual=residual) for activation in ACTIVATIONS for residual in (False, True))
    yield Fusion(residual=True)
