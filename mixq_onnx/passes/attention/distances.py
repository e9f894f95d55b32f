"""This module follows arithmetic on the distance between two tokens, and evaluates it for every distance."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, numpy_helper

from mixq_onnx.graph.constants import evaluate_op
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import dtype_of
from mixq_onnx.graph.walk import RESHAPES, attributes, is_op
from mixq_onnx.passes.attention.indexing import counted_axes

MOST_TOKENS = 1 << 17  # For more, each tensor of distances would take over 128 GiB.
_ARITHMETIC = (
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sign", "Log", "Floor", "Ceil", "Min", "Max", "Clip", "Cast", "Where"),
    *("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "And", "Or", "Not", "Identity"),
)
_REPEATS = ("Expand", "Slice", *RESHAPES)


@dataclass(frozen=True)
class Distance:
    """A distance is the difference of a row and a column that count the same tokens."""

    editor: Editor
    node: NodeProto
    sign: int
    """It is 1 for the row's number less the column's, and -1 for the reverse."""

    def steps(self, *, with_repeats: bool = False) -> list[NodeProto]:
        """Return the nodes that compute each element from the same one of the distance, and from numbers alone.

        `with_repeats` adds those that change only the axes before the last two.
        """
        editor, shapes, name = self.editor, self.editor.shapes, self.node.output[0]
        nodes, known = [], {name}
        for node in editor.nodes(*_ARITHMETIC, *_REPEATS):
            if known.isdisjoint(node.input) or shapes[node.output[0]].dims[-2:] != shapes[name].dims[-2:]:
                continue
            if is_op(node, *_REPEATS):
                follows = with_repeats and node.input[0] in known and not any(node.input[4:])  # A Slice may step back.
            else:
                follows = len(node.input) <= 3 and all(x in known or self._number(x) is not None for x in node.input)
                follows &= with_repeats or shapes.same(node.output[0], name)
            if follows:
                nodes.append(node)
                known.add(node.output[0])
        return nodes

    def tabulate(self, steps: Sequence[NodeProto]) -> dict[str, np.ndarray]:
        """Return each step's result for every value of the distance. Negative ones count from the end."""
        name = self.node.output[0]
        distances = np.arange(-MOST_TOKENS, MOST_TOKENS, dtype=dtype_of(self.editor.element_type(name)))
        values = {name: np.roll(distances, MOST_TOKENS)}
        for node in steps:
            if is_op(node, *_REPEATS):
                values[node.output[0]] = values[node.input[0]]
            else:
                operands = [np.asarray(values[x] if x in values else self._number(x)) for x in node.input]
                values[node.output[0]] = evaluate_op(node.op_type, operands, **attributes(node))
        return values

    def _number(self, name: str) -> np.ndarray | None:
        """Return the number that a value is, or is filled with."""
        maker = self.editor.flow.producer.get(name)
        if maker and is_op(maker, "ConstantOfShape") and (fill := attributes(maker).get("value")):
            return numpy_helper.to_array(fill).reshape(())
        number = self.editor.fixed_value(maker.input[0] if maker and is_op(maker, "Expand") else name, 1)
        return number.reshape(()) if number is not None and number.size else None


def find_distances(editor: Editor) -> Iterator[Distance]:
    for node in editor.nodes("Sub"):
        dims, steps = editor.shapes[node.output[0]].dims, (counted_axes(editor, x) for x in node.input)
        is_square = len(dims) > 1 and isinstance(dims[-1], str) and dims[-1] == dims[-2]
        if is_square and (axes := list(steps)) in ([{-1: 1}, {-2: 1}], [{-2: 1}, {-1: 1}]):
            yield Distance(editor, node, 1 if axes[0] == {-2: 1} else -1)
