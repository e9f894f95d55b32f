"""This module follows the contents of the short integer vectors in which a graph computes its shapes."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from onnx import NodeProto, TensorProto, numpy_helper

from mixq_onnx.graph.constants import literal
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.shapes.sizes import Dim, Sizes
from mixq_onnx.graph.walk import attributes, initializers, is_op

_LONGEST = 16
PAST_ANY_END = 2**62
"""A Slice that ends here or later takes all that is left."""
TYPES = (TensorProto.INT64, TensorProto.INT32)
_ARITHMETIC: dict[str, Callable[[int, int], int | Fraction]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": Fraction,
    "Mod": operator.mod,
}

Elements = tuple[Dim | None, ...]
"""None for one that isn't known."""


@dataclass(frozen=True)
class _Unknown:
    """This is a number that the graph computes. A later node may show which size it is."""

    name: str
    least: float = -math.inf
    most: float = math.inf
    terms: tuple[Dim, ...] = ()
    """The sizes that it is the sum of, if it is."""


_Followed = tuple[Dim | _Unknown | None, ...]


class Integers:
    """This follows only scalars and vectors, and must visit the nodes in order."""

    def __init__(self, model: Model, sizes: Sizes) -> None:
        self._sizes = sizes
        self._values: dict[str, _Followed] = {}
        self._learned: dict[_Unknown, Dim] = {}
        overridable = {value.name for value in model.proto.graph.input}
        for tensor in initializers(model.proto.graph).values():
            if tensor.name not in overridable:
                self._store(tensor.name, tensor)

    def get(self, name: str) -> Elements | None:
        return None if (elements := self._values.get(name)) is None else tuple(map(self._resolved, elements))

    def _resolved(self, element: Dim | _Unknown | None) -> Dim | None:
        if not isinstance(element, _Unknown):
            return element
        return self._learned.get(element) or (self._sizes.sum(element.terms) if element.terms else None)

    def terms_of(self, name: str) -> tuple[Dim, ...]:
        """Return the two sizes that a number is the sum of, if the sum itself is not yet known as a size."""
        element, *others = self._values.get(name) or (None,)
        return element.terms if isinstance(element, _Unknown) and not others and not self._resolved(element) else ()

    def learn(self, target: str, dims: Sequence[Dim]) -> None:
        """Record that a Reshape which always runs gave these sizes. A number that may be -1 need not be its size."""
        for element, dim in zip(self._values.get(target, ()), dims, strict=False):
            if isinstance(element, _Unknown) and element.least >= 0 and self._resolved(element) is None:
                self._learned[element] = dim

    def follow_number(self, node: NodeProto, *, of_booleans: bool) -> None:
        """Follow a node's result, which is one integer, even if nothing but its bounds is known."""
        name, (element, *_) = node.output[0], self._values.get(node.output[0]) or (None,)
        if element is not None:
            return
        operands = [(self._values.get(operand) or (None,))[0] for operand in node.input]
        terms = tuple(operand for operand in operands if isinstance(operand, int | str))
        if is_op(node, "Cast") and of_booleans:
            self._values[name] = (_Unknown(name, 0, 1),)
        elif is_op(node, *_ARITHMETIC):
            is_sum = node.op_type == "Add" and len(terms) == 2
            self._values[name] = (_Unknown(name, _least(node.op_type, *operands), terms=terms if is_sum else ()),)
        else:
            self._values[name] = (_Unknown(name),)

    def numbers(self, name: str) -> tuple[int, ...] | None:
        """Return the elements, if all are fixed."""
        elements = self._values.get(name, (None,))
        numbers = tuple(element for element in elements if isinstance(element, int))
        return numbers if len(numbers) == len(elements) else None

    def run_of(self, node: NodeProto) -> tuple[int, Dim | None, Dim | None] | None:
        """Return the axis, start and end of a Slice that takes consecutive entries along one axis."""
        starts, ends, axes, steps = [*node.input[1:], "", "", "", ""][:4]
        if len(axis := self.numbers(axes) or ()) != 1 or (steps and self.numbers(steps) != (1,)):
            return None
        return axis[0], (self.get(starts) or (None,))[0], (self.get(ends) or (None,))[0]

    def visit(self, node: NodeProto, dims: Sequence[Dim] | None) -> None:
        """`dims` is the shape of the node's first input, if its rank is known."""
        if tensor := literal(node):
            self._store(node.output[0], tensor)
        elif is_op(node, "Shape") and dims is not None:
            options = attributes(node)
            self._values[node.output[0]] = tuple(dims[options.get("start") : options.get("end")])
        elif dims is not None and len(dims) < 2:
            elements = self._computed(node)
            if elements is not None and len(elements) <= _LONGEST:
                self._values[node.output[0]] = elements

    def _store(self, name: str, tensor: TensorProto) -> None:
        if tensor.data_type in TYPES and len(tensor.dims) < 2 and math.prod(tensor.dims) <= _LONGEST:
            self._values[name] = tuple(numpy_helper.to_array(tensor).reshape(-1).tolist())

    def _computed(self, node: NodeProto) -> _Followed | None:
        given = [self._values.get(name) for name in node.input]
        inputs = [elements for elements in given if elements is not None]
        if (first := given[0]) is None:
            return None
        if is_op(node, "Identity", "Squeeze", "Unsqueeze", "Reshape"):
            return first
        if is_op(node, "Cast") and attributes(node)["to"] in TYPES:
            return first
        if len(inputs) < len(given):
            return None
        if is_op(node, "Concat"):
            return sum(inputs, ())
        length = max(map(len, inputs))
        if is_op(node, "Max") and inputs[1:] == [(0,)]:
            return tuple(element if _bounds(element)[0] >= 0 else None for element in first)
        if is_op(node, *_ARITHMETIC, "Equal", "Where") and all(len(elements) in (1, length) for elements in inputs):
            columns = zip(*(elements * length if len(elements) == 1 else elements for elements in inputs), strict=True)
            return tuple(self._element(node.op_type, tuple(map(self._resolved, column))) for column in columns)
        if is_op(node, "ConstantOfShape") and len(first) == 1 and isinstance(first[0], int) and first[0] <= _LONGEST:
            fill = attributes(node).get("value", TensorProto())
            return (numpy_helper.to_array(fill).item(),) * first[0] if fill.data_type in TYPES else None
        numbers = [self.numbers(name) or () for name in node.input[1:]]
        if is_op(node, "Gather") and numbers[0] and all(-len(first) <= index < len(first) for index in numbers[0]):
            return tuple(first[index] for index in numbers[0])
        if is_op(node, "Slice") and numbers and all(numbers) and numbers[3:] in ([], [(1,)]):
            return first[numbers[0][0] : numbers[1][0]]
        return None

    def _element(self, op_type: str, operands: Elements) -> Dim | None:
        """A symbol is a size, so never negative. Exporters compare shapes with -1 before an Expand."""
        left, right = operands[:2]
        if op_type == "Where":
            return None if left is None else operands[1 if left else 2]
        if left is None or right is None:
            return None
        numbers = [operand for operand in (left, right) if isinstance(operand, int)]
        negative = min(numbers, default=0) < 0
        if op_type == "Equal":
            return int(left == right) if len(numbers) == 2 or negative else None
        if (op_type in ("Div", "Mod") and right == 0) or (op_type == "Mod" and (negative or len(numbers) < 2)):
            return None
        if len(numbers) == 2:
            return int(_ARITHMETIC[op_type](*numbers))  # ONNX divides towards zero
        if negative:
            return None
        if op_type == "Add":
            return (left or right) if 0 in numbers else self._sizes.sum([left, right])
        if op_type == "Sub":
            return self._sizes.difference(left, right)
        return self._sizes.product([left, right]) if op_type == "Mul" else self._sizes.quotient([left], [right])


def _least(op_type: str, left: Dim | _Unknown | None, right: Dim | _Unknown | None) -> float:
    """Return a number that the result of this arithmetic is never below."""
    (low, _), (least, most) = _bounds(left), _bounds(right)
    if op_type in ("Add", "Sub"):
        return low + least if op_type == "Add" else low - most
    if op_type == "Div" and 0 < least == most and math.isfinite(low):
        return int(low / least)
    return 0 if min(low, least) >= 0 else -math.inf


def _bounds(element: Dim | _Unknown | None) -> tuple[float, float]:
    if isinstance(element, _Unknown):
        return element.least, element.most
    return (element, element) if isinstance(element, int) else (0 if element else -math.inf, math.inf)
