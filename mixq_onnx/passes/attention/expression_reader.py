"""This module reads the elementwise arithmetic behind a mask or a scale, less the Expands that make it quadratic."""

import math
from itertools import dropwhile

import numpy as np
from onnx import NodeProto, numpy_helper

from mixq_onnx.graph.constants import evaluate_op
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.walk import attributes, is_op
from mixq_onnx.passes.attention.axes import COPYING
from mixq_onnx.passes.attention.block import Extent
from mixq_onnx.passes.attention.causal import COMPARISONS, Triangles
from mixq_onnx.passes.attention.expressions import (
    BOOL,
    ELEMENTWISE,
    Band,
    Expression,
    Number,
    Step,
    Term,
    folded,
    terms,
)
from mixq_onnx.passes.attention.intervals import Range
from mixq_onnx.passes.attention.values import dims_of, type_of
from mixq_onnx.passes.base import Declined

_MOST_STEPS = 64  # in one expression; what lies further back is a term


class ExpressionReader:
    def __init__(self, editor: Editor, extent: Extent | None) -> None:
        """Without the `extent` of a block, nothing is taken for a causal triangle."""
        self._editor, self._triangles = editor, Triangles(editor, extent)
        self._is_in_block = extent is not None
        self._steps = 0

    def read(self, name: str) -> Expression:
        """Return an expression that equals the value once both are broadcast."""
        self._steps = 0
        return self._read(name)

    def number(self, name: str) -> float | None:
        """Return the value, if all its elements are known to be this one."""
        value = self.read(name)
        return value.value if isinstance(value, Number) else None

    def known_range(self, name: str) -> Range | None:
        """Return the one number that a value holds as a range, or None if the graph doesn't prove one."""
        try:
            number = self.number(name)
        except Declined:
            return None
        return None if number is None or math.isnan(number) else Range.of(number)

    def _read(self, name: str) -> Expression:
        editor = self._editor
        self._steps += 1
        if self._is_fixed(name):
            return self._constant(name, editor.constants[name].read())
        if (numbers := editor.shapes.integers.numbers(name)) and len(numbers) == 1:
            return Number(numbers[0], type_of(editor, name))
        if self._steps > _MOST_STEPS or not (node := editor.flow.producer.get(name)):
            return self._term(name)
        if is_op(node, "Identity", "Expand") or self._adds_leading_axes(node) or self._takes_all(node):
            return self._read(node.input[0])
        if is_op(node, *COPYING) and (number := self._number_behind(node)):
            return number
        if is_op(node, "ConstantOfShape"):
            fill = attributes(node).get("value")
            return Number(numpy_helper.to_array(fill).item() if fill else 0, type_of(editor, name))
        if is_op(node, "Cast", "CastLike"):
            value, same = self._read(node.input[0]), type_of(editor, node.input[0]) == type_of(editor, name)
            if same:
                return value
            cast = folded("Cast", value, to=editor.element_type(name))
            return _as_flag(cast) if type_of(editor, name) == BOOL else cast
        if is_op(node, "Trilu") and isinstance(fill := self._read(node.input[0]), Number):
            triangle, band = self._triangles.of_trilu(node, fill.value), self._triangles.band_of_trilu(node, fill.value)
            return self._term(name, triangle, band)
        triangle, band = self._triangles.of_comparison(node), self._triangles.band_of_comparison(node)
        if triangle or band:
            return self._term(name, triangle, band)
        if is_op(node, *ELEMENTWISE) and (len(node.input) == 2 or node.op_type not in ("Min", "Max")):
            return self._elementwise(node)
        return self._term(name)

    def _elementwise(self, node: NodeProto) -> Expression:
        if is_op(node, "Equal", *COMPARISONS) and all(map(self._is_fixed, node.input)):
            arrays = [self._editor.constants[name].read() for name in node.input]
            return self._constant(node.output[0], evaluate_op(node.op_type, arrays))
        operands = list(map(self._read, node.input))
        from_zero = node.op_type == "GreaterOrEqual" and self._triangles.counts_from_zero(node.input[0])
        if from_zero and isinstance(operands[1], Number) and operands[1].value <= 0:
            return Number(True, BOOL)  # how transformers says that attention is not causal
        if is_op(node, "Where") and _tells_if_nonzero(operands[0], operands[2]):
            operands[2] = Number(0, type_of(self._editor, node.output[0]))  # x.masked_fill(x.bool(), fill)
        result = folded(node.op_type, *operands)
        return _as_flag(result) if is_op(node, "Equal", *COMPARISONS) else result

    def _number_behind(self, copy: NodeProto) -> Number | None:
        """Return the one number that a node copies, as when a missing mask is made of ones and then indexed."""
        name, producers = copy.input[0], self._editor.flow.producer
        while (node := producers.get(name)) and is_op(node, "Cast", *COPYING):
            name = node.input[0]
        if not node or not is_op(node, "ConstantOfShape") or not self._editor.element_type(name):
            return None
        value = self._read(copy.input[0]) if self._editor.shapes.rank(copy.input[0]) is not None else None
        return value if isinstance(value, Number) else None

    def _is_fixed(self, name: str) -> bool:
        """Return whether a value is a constant. In a block, a single number that a feed could override becomes one."""
        editor = self._editor
        if name not in editor.constants:
            return False
        is_setting = all(math.prod(tensor.dims) == 1 for tensor in editor.constants[name].tensors)
        if self._is_in_block and is_setting and editor.may_be_overridden(name):
            editor.freeze([name])
        return not editor.may_be_overridden(name)

    def _constant(self, name: str, array: np.ndarray) -> Expression:
        if array.size and (array == array.flat[0]).all():
            return Number(array.flat[0].item(), array.dtype)
        triangle = self._triangles.of_constant(array)
        band = None if triangle else self._triangles.band_of_constant(array)
        return Term(name, array.shape, array.dtype, triangle, band)

    def _term(self, name: str, triangle: tuple[float, float] | None = None, band: Band | None = None) -> Term:
        dims, dtype = dims_of(self._editor, name), type_of(self._editor, name)
        return Term(name, dims, dtype, triangle, None if triangle else band)

    def _takes_all(self, node: NodeProto) -> bool:
        """Return whether a node is a Slice that leaves nothing out, as Optimum cuts a mask to the keys' length."""
        shapes = self._editor.shapes
        return (
            is_op(node, "Slice") and bool(shapes.integers.run_of(node)) and shapes.same(node.input[0], node.output[0])
        )

    def _adds_leading_axes(self, node: NodeProto) -> bool:
        if not is_op(node, "Unsqueeze", "Reshape", "Squeeze"):
            return False
        before, after = (self._editor.shapes[name] for name in (node.input[0], node.output[0]))
        if before.stem or after.stem or len(before.dims) > len(after.dims):
            return False
        return len({tuple(dropwhile(lambda dim: dim == 1, shape.dims)) for shape in (before, after)}) == 1


def _as_flag(test: Expression) -> Expression:
    """Return a test of one term as a term of its own, which has two values however many the tested one has."""
    found = set(terms(test))
    if len(found) != 1 or (term := found.pop()).triangle or term.band:
        return test
    return Term(test, term.dims, BOOL)


def _tells_if_nonzero(flag: Expression, value: Expression) -> bool:
    cast = flag.source if isinstance(flag, Term) else None
    return isinstance(cast, Step) and cast.op == "Cast" and cast.inputs == (value,)
