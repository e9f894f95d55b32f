"""Reading the elementwise arithmetic behind a mask or a scale, without the Expands that make a mask quadratic."""

from itertools import dropwhile

from onnx import NodeProto, numpy_helper

from mixq_onnx.attention.block import Extent
from mixq_onnx.attention.expressions import BOOL, ELEMENTWISE, Expression, Number, Term, folded, terms
from mixq_onnx.attention.triangles import COMPARISONS, Triangles
from mixq_onnx.attention.values import dims_of, type_of
from mixq_onnx.fusion.editor import Editor
from mixq_onnx.graph.walk import attributes, is_op

_MOST_STEPS = 64  # in one expression; what lies further back is a term


class Reader:
    def __init__(self, editor: Editor, extent: Extent) -> None:
        self._editor, self._triangles = editor, Triangles(editor, extent)
        self._inputs = {value.name for value in editor.model.proto.graph.input}  # which override an initializer
        self._steps = 0

    def read(self, name: str) -> Expression:
        """Equal to the value once both are broadcast."""
        self._steps = 0
        return self._read(name)

    def number(self, name: str) -> float | None:
        """The value, if all its elements are known to be this one."""
        value = self.read(name)
        return value.value if isinstance(value, Number) else None

    def _read(self, name: str) -> Expression:
        editor = self._editor
        self._steps += 1
        if name in editor.constants and self._inputs.isdisjoint(t.name for t in editor.constants[name].tensors):
            return self._constant(name)
        if (numbers := editor.shapes.integers.numbers(name)) and len(numbers) == 1:
            return Number(numbers[0], type_of(editor, name))
        if self._steps > _MOST_STEPS or not (node := editor.flow.producer.get(name)):
            return self._term(name)
        if is_op(node, "Identity", "Expand") or self._adds_leading_axes(node):
            return self._read(node.input[0])
        if is_op(node, "ConstantOfShape"):
            fill = attributes(node).get("value")
            return Number(numpy_helper.to_array(fill).item() if fill else 0, type_of(editor, name))
        if is_op(node, "Cast", "CastLike"):
            value, same = self._read(node.input[0]), type_of(editor, node.input[0]) == type_of(editor, name)
            return value if same else folded("Cast", value, to=editor.element_type(name))
        if is_op(node, "Trilu") and isinstance(fill := self._read(node.input[0]), Number):
            return self._term(name, self._triangles.of_trilu(node, fill.value))
        if triangle := self._triangles.of_comparison(node):
            return self._term(name, triangle)
        if is_op(node, *ELEMENTWISE) and (len(node.input) == 2 or node.op_type not in ("Min", "Max")):
            return self._elementwise(node)
        return self._term(name)

    def _elementwise(self, node: NodeProto) -> Expression:
        operands = list(map(self._read, node.input))
        from_zero = node.op_type == "GreaterOrEqual" and self._triangles.counts_from_zero(node.input[0])
        if from_zero and isinstance(operands[1], Number) and operands[1].value <= 0:
            return Number(True, BOOL)  # how transformers says that attention is not causal
        result = folded(node.op_type, *operands)
        if is_op(node, "Equal", *COMPARISONS) and len(found := set(terms(result))) == 1:
            (term,) = found
            # A flag of its own, since trying 0 and 1 for what it compares may not show both outcomes.
            return result if term.triangle else Term(result, term.dims, BOOL)
        return result

    def _constant(self, name: str) -> Expression:
        array = self._editor.constants[name].read()
        if array.size and (array == array.flat[0]).all():
            return Number(array.flat[0].item(), array.dtype)
        return Term(name, array.shape, array.dtype, self._triangles.of_constant(array))

    def _term(self, name: str, triangle: tuple[float, float] | None = None) -> Term:
        return Term(name, dims_of(self._editor, name), type_of(self._editor, name), triangle)

    def _adds_leading_axes(self, node: NodeProto) -> bool:
        if not is_op(node, "Unsqueeze", "Reshape", "Squeeze"):
            return False
        before, after = (self._editor.shapes[name] for name in (node.input[0], node.output[0]))
        if before.stem or after.stem or len(before.dims) > len(after.dims):
            return False
        return len({tuple(dropwhile(lambda dim: dim == 1, shape.dims)) for shape in (before, after)}) == 1
