"""This pass turns arithmetic on the distance between two tokens into one lookup.

MPNet, T5 and DeBERTa sort the distances j - i into buckets with twenty nodes. Here those nodes run once, for every
distance that there can be.
"""

from collections.abc import Iterator

import numpy as np
from onnx import NodeProto, numpy_helper

from mixq_onnx.graph.constants import evaluate_op
from mixq_onnx.graph.model import dtype_of
from mixq_onnx.graph.shapes.vectors import TYPES
from mixq_onnx.graph.walk import attributes, is_op
from mixq_onnx.passes.attention.indexing import counted_axes
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.rule import NodeRule

_MOST_TOKENS = 1 << 17  # For more, each tensor of distances would take over 128 GiB.
_FEWEST_NODES = 4
_ARITHMETIC = (
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sign", "Log", "Floor", "Ceil", "Min", "Max", "Clip", "Cast", "Where"),
    *("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal", "And", "Or", "Not", "Identity"),
)


class TabulateDistances(NodeRule[tuple[NodeProto, np.ndarray]]):
    kind = "distance"

    def find(self) -> Iterator[NodeProto]:
        """Yield each difference of a row and a column that count the same tokens."""
        for node in self.editor.nodes("Sub"):
            shape, steps = self.editor.shapes[node.output[0]], (counted_axes(self.editor, x) for x in node.input)
            is_square = len(shape.dims) > 1 and isinstance(shape.dims[-1], str) and shape.dims[-1] == shape.dims[-2]
            if is_square and list(steps) in ([{-1: 1}, {-2: 1}], [{-2: 1}, {-1: 1}]):
                yield node

    def check(self, distance: NodeProto) -> tuple[NodeProto, np.ndarray]:
        """Return the arithmetic's last node, and its result for each distance. Negative ones count from the end."""
        editor, name = self.editor, distance.output[0]
        nodes = self._arithmetic_on(distance)
        needed = [node for node in nodes if editor.is_needed(node.output[0], nodes)]
        if len(nodes) < _FEWEST_NODES or len(needed) != 1 or editor.element_type(needed[0].output[0]) not in TYPES:
            raise Declined("it doesn't lead to one tensor of integers, or does so in a few steps already")
        distances = np.arange(-_MOST_TOKENS, _MOST_TOKENS, dtype=dtype_of(editor.element_type(name)))
        values = {name: np.roll(distances, _MOST_TOKENS)}
        for node in nodes:
            operands = [values[x] if x in values else self._number(x) for x in node.input]
            values[node.output[0]] = evaluate_op(node.op_type, [*map(np.asarray, operands)], **attributes(node))
        return needed[0], values[needed[0].output[0]]

    def replace(self, distance: NodeProto, checked: tuple[NodeProto, np.ndarray]) -> str:
        (last, table), b = checked, self.editor.builder(distance.name or "distance")
        b("Gather", self.editor.store(f"{last.output[0]}.by_distance", table), distance.output[0], outputs=last.output)
        self.editor.replace(last, b.nodes)
        return "Gather"

    def _arithmetic_on(self, distance: NodeProto) -> list[NodeProto]:
        """Return the nodes that compute each element from the same one of `distance` and from numbers alone."""
        editor, nodes, known = self.editor, [], {distance.output[0]}
        for node in editor.nodes(*_ARITHMETIC):
            if known.isdisjoint(node.input) or len(node.input) > 3 or not all(node.input):
                continue
            keeps_shape = editor.shapes.same(node.output[0], distance.output[0])
            if keeps_shape and all(name in known or self._number(name) is not None for name in node.input):
                nodes.append(node)
                known.add(node.output[0])
        return nodes

    def _number(self, name: str) -> np.ndarray | None:
        """Return the number that a value is, or is filled with."""
        maker = self.editor.flow.producer.get(name)
        if maker and is_op(maker, "ConstantOfShape") and (fill := attributes(maker).get("value")):
            return numpy_helper.to_array(fill).reshape(())
        number = self.editor.fixed_value(maker.input[0] if maker and is_op(maker, "Expand") else name, 1)
        return number.reshape(()) if number is not None and number.size else None
