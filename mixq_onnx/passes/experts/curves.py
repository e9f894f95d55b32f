"""This module names the activation between an expert's two layers, in whichever elementwise ops it is spelled.

The graph proves that the nodes work on one or two slices of the first layer, element by element and with scalars alone.
So they are one function of a gate and a factor, and a grid of values tells which.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Generic, TypeVar

import numpy as np
from onnx import NodeProto, TensorProto, helper

from mixq_onnx.graph.constants import evaluate_nodes
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import FLOATS
from mixq_onnx.graph.walk import RESHAPES, is_op, opset_of
from mixq_onnx.ops import Packed
from mixq_onnx.ops.prologues import CLAMP, CLAMPED_SWIGLU, EXPERT_ACTIVATIONS, Prologue
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.experts.moe_op import NO_LIMIT

_ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Min", "Max", "Clip", "Sqrt", "Exp"),
    *("Sigmoid", "Tanh", "Erf", "Relu", "Gelu", "Swish"),
)
_TOLERANCE = 2e-3  # A constant such as GELU's may have been rounded to 16 bits.
_MOST_NODES = 32
_UNKNOWN = "its activation is none that we have"

Leaf = TypeVar("Leaf")


class Curve(Generic[Leaf]):
    """A curve is the nodes that lead to a value from those values for which `leaf` gives something."""

    def __init__(self, editor: Editor, result: str, leaf: Callable[[str], Leaf | None]) -> None:
        self._editor, self._result, self._leaf = editor, result, leaf
        self._nodes: list[NodeProto] = []
        self._scalars: dict[str, np.ndarray] = {}
        self._leaves: dict[str, Leaf] = {}
        self._visit(result, set())

    def identify(self) -> tuple[Prologue, dict[str, float], list[Leaf]]:
        """Return the activation, its attributes, and its inputs with the gate first."""
        leaves, numbers = list(self._leaves.values()), sorted({float(x) for x in self._scalars.values()})
        leaves = [leaf for place, leaf in enumerate(leaves) if leaf not in leaves[:place]]
        if len(leaves) not in (1, 2):
            raise Declined(_UNKNOWN)
        far = [1.5 * abs(number) for number in (*numbers, 20, 200, 2000) if abs(number) < 1e9]
        points = np.array([*np.linspace(-6, 6, 25), *far, *np.negative(far)], np.float32)
        grid = np.stack(np.meshgrid(*[points] * len(leaves)), -1).reshape(-1, len(leaves))
        inputs = {name: grid[:, leaves.index(leaf), None] for name, leaf in self._leaves.items()}
        given = evaluate_nodes(self._nodes, inputs | self._scalars, self._result, opset_of(self._editor.model.proto))
        sizes = np.abs(given) + np.maximum(np.abs(grid), 1).prod(1, keepdims=True)

        def error(candidate: tuple[Prologue, dict[str, float], int]) -> float:
            activation, options, order = candidate
            wanted = activation.reference(grid[:, ::order].astype(np.float64), Packed({}, options))
            return float(np.nan_to_num(np.abs(wanted - given) / sizes, nan=np.inf).max())

        # The error is rounded, so that the plain SwiGLU wins against a clamped one that does the same.
        best = min(_candidates(len(leaves), numbers), key=lambda candidate: round(error(candidate), 5))
        if error(best) > _TOLERANCE:
            raise Declined(_UNKNOWN)
        return best[0], best[1], leaves[:: best[2]]

    def _visit(self, name: str, seen: set[str]) -> None:
        editor, node = self._editor, self._editor.flow.producer.get(name)
        if not name or name in seen:
            return
        seen.add(name)
        if (scalar := editor.fixed_value(name, 1)) is not None:
            self._scalars[name] = scalar.astype(np.float32).reshape(())
        elif (leaf := self._leaf(name)) is not None:
            self._leaves[name] = leaf
        elif node and keeps_values(editor, node):
            self._visit(node.input[0], seen)
            self._nodes.append(helper.make_node("Identity", node.input[:1], [name]))
        elif node and is_op(node, *_ELEMENTWISE) and len(seen) < 2 * _MOST_NODES and self._aligned(node.input):
            for source in node.input:
                self._visit(source, seen)
            self._nodes.append(node)
        else:
            raise Declined(_UNKNOWN)

    def _aligned(self, names: Sequence[str]) -> bool:
        """Return whether no operand but a scalar is broadcast."""
        varying = [name for name in names if name and name not in self._editor.constants]
        return len({fixed_dims(self._editor, name) for name in varying}) < 2


def keeps_values(editor: Editor, node: NodeProto) -> bool:
    """Return whether a node gives its input's values in the same order, at most rounded to another float type."""
    if is_op(node, "Cast", "CastLike"):
        before, after = (editor.element_type(name) for name in (node.input[0], node.output[0]))
        return {before, after} <= set(FLOATS) or {before, after} <= {TensorProto.INT32, TensorProto.INT64}
    return is_op(node, *RESHAPES, "Identity")


def forms_of(editor: Editor, name: str) -> list[str]:
    """List a value, and those from which it was only reshaped or cast, the earliest last."""
    forms = [name]
    while (node := editor.flow.producer.get(forms[-1])) and keeps_values(editor, node):
        forms.append(node.input[0])
    return forms


def fixed_dims(editor: Editor, name: str) -> tuple[int | None, ...]:
    """Return a value's shape, with None for a size that varies."""
    if editor.shapes.rank(name) is None:
        raise Declined("the rank of a value in it is unknown")
    return tuple(dim if isinstance(dim, int) else None for dim in editor.shapes[name].dims)


def _candidates(inputs: int, numbers: Sequence[float]) -> Iterator[tuple[Prologue, dict[str, float], int]]:
    """Yield each activation with its attributes, and 1 if the gate is the first input or else -1."""
    for activation in (each for each in EXPERT_ACTIVATIONS.values() if each.width == inputs):
        clamps = product([1.0, *numbers], [0.0, *numbers], [NO_LIMIT, *(x for x in numbers if x > 0)])
        choices = [dict(zip(CLAMP, x, strict=True)) for x in clamps] if activation is CLAMPED_SWIGLU else [{}]
        yield from ((activation, options, order) for options in choices for order in (1, -1))
