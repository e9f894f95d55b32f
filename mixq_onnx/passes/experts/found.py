"""This module describes a mixture of experts as a reader found it, whatever its form in the graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial

import numpy as np
from onnx import NodeProto, helper

from mixq_onnx.graph.constants import Constant
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import FLOATS, dtype_of
from mixq_onnx.ops.builder import Builder
from mixq_onnx.ops.prologues import Prologue
from mixq_onnx.passes.base import Declined


@dataclass(frozen=True)
class Stack:
    """A stack is a constant with a matrix [N,K] or a vector [N] for each expert, or some of their rows."""

    constant: Constant
    shape: tuple[int, ...]
    """As it is stored."""
    dtype: np.dtype
    transposed: bool = False
    rows: range | None = None

    @classmethod
    def of(cls, editor: Editor, name: str, rank: int) -> "Stack":
        if name not in editor.constants or editor.may_be_overridden(name):
            raise Declined("its weights are not constant")
        shape, dtype = editor.constants.describe(name)
        if len(shape) != rank or 0 in shape or dtype not in map(dtype_of, FLOATS):
            raise Declined("its weights are not stacked by expert in fp32, fp16 or bf16")
        return cls(editor.constants[name], shape, dtype)

    @property
    def dims(self) -> tuple[int, ...]:
        """The shape of what `read` gives."""
        n, *k = self.shape[:0:-1] if self.transposed else self.shape[1:]
        return (n if self.rows is None else len(self.rows), *k)

    @property
    def element_type(self) -> int:
        return helper.np_dtype_to_tensor_dtype(self.dtype)

    def read(self, expert: int) -> np.ndarray:
        constant, weights = self.constant, self.constant.model.weights
        entry = _computed(constant)[expert] if constant.nodes else weights.entry(constant.tensors[0], expert)
        entry = entry.T if self.transposed else entry
        return entry if self.rows is None else entry[self.rows.start : self.rows.stop : self.rows.step]


@lru_cache(maxsize=3)
def _computed(constant: Constant) -> np.ndarray:
    """Return a stack that nodes compute, which can only be read whole."""
    return constant.read()


@dataclass(frozen=True)
class Side:
    """One of an expert's two layers has the rows of these stacks, one after the other."""

    weights: Sequence[Stack]
    biases: Sequence[Stack | None]


@dataclass(frozen=True)
class Found:
    place: NodeProto
    """The node whose output the mixture gives."""
    up: Side
    down: Side
    activation: Prologue
    top_k: int
    inputs: Callable[[Builder], tuple[str, str, str]]
    """It adds the nodes that give x [T,H], ids [T,top_k] and shares [T,top_k], in the neutral node's types."""
    output: Callable[[Builder, str], str]
    """It adds those that turn y [T,H] into the place's output."""
    options: Mapping[str, float] = field(default_factory=dict)

    def check(self) -> None:
        """Decline a mixture whose tensors don't fit together."""
        sides = [(w, bias) for side in (self.up, self.down) for w, bias in zip(side.weights, side.biases, strict=True)]
        stacks, (hidden, inner) = [x for pair in sides for x in pair if x], self.down.weights[0].dims
        fits = len({(stack.shape[0], stack.dtype) for stack in stacks}) == 1
        fits &= all(bias is None or bias.dims == weight.dims[:1] for weight, bias in sides)
        fits &= all(weight.dims[1] == hidden for weight in self.up.weights)
        if not fits or sum(weight.dims[0] for weight in self.up.weights) != self.activation.width * inner:
            raise Declined("the shapes or types of its weights don't fit together")


def store_side(editor: Editor, side: Side) -> tuple[str, str]:
    """Return the initializers that hold a side's weights and biases, or "" if it has no biases."""
    first, n = side.weights[0], sum(weight.dims[0] for weight in side.weights)

    def store(stacks: Sequence[Stack | None], *dims: int) -> str:
        named = next(filter(None, stacks))
        if len(stacks) == 1 and not (named.constant.nodes or named.transposed or named.rows):
            return named.constant.name
        origin = next((tensor.name for tensor in named.constant.tensors), named.constant.name)
        name, element_type = editor.names.fresh(f"{origin}.reordered"), first.element_type
        stacked = editor.model.weights.stacked(name, [first.shape[0], *dims], element_type, partial(read, stacks))
        return editor.add_tensor(stacked)

    def read(stacks: Sequence[Stack | None], expert: int) -> np.ndarray:
        pairs = zip(stacks, side.weights, strict=True)
        return np.concatenate([x.read(expert) if x else np.zeros(w.dims[0], w.dtype) for x, w in pairs])

    return store(side.weights, n, first.dims[1]), store(side.biases, n) if any(side.biases) else ""
