"""This module takes in the guard with which transformers' exporter gives zeros to a query that sees no key.

    where(sum(visible, -1) < 1, 0, softmax(scores + bias) @ v)

The ops give those zeros themselves, if the keys are hidden by minus infinity.
"""

import math

from onnx import NodeProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.walk import is_op
from mixq_onnx.ops.window import HIDDEN
from mixq_onnx.passes.attention.expression_reader import ExpressionReader
from mixq_onnx.passes.attention.expressions import BOOL, Expression, Number, Step, folded, terms
from mixq_onnx.passes.attention.intervals import ZERO, Range, bounds, type_of_result
from mixq_onnx.passes.attention.mask_inputs import MaskInputs
from mixq_onnx.passes.attention.values import type_of
from mixq_onnx.passes.patterns import View, node, value

_COUNT = node("ReduceSum", value("visible"), ...).where(
    lambda view, name: view.editor.shapes.reduces_last_axis(view.producer(name))
)
_GUARD = node("Where", node("Less", _COUNT, 1), 0, value("y"))


def with_guard(
    editor: Editor, reader: ExpressionReader, inputs: MaskInputs, product: NodeProto, bias: Expression
) -> tuple[str, Expression]:
    """Return a block's result and its bias, with the guard if the product with V has one."""
    y, shapes = product.output[0], editor.shapes
    for guard in (each for each in editor.flow.readers[y] if is_op(each, "Where")):
        found = View(editor, product).match(_GUARD, guard.output[0], {"y": y})
        if found and shapes[guard.output[0]] == shapes[y] and not editor.is_needed(y, [guard]):
            visible = _before_casts(reader.read(found["visible"]))
            if _hides_just_the_others(bias, visible, inputs):
                kept, hidden = (Number(level, type_of(editor, y)) for level in (0, -math.inf))
                return guard.output[0], folded("Where", visible, kept, hidden)
    return y, bias


def _before_casts(flags: Expression) -> Expression:
    while isinstance(flags, Step) and flags.op == "Cast":
        flags = flags.inputs[0]
    return Number(bool(flags.value), BOOL) if isinstance(flags, Number) and flags.value in (0, 1) else flags


def _hides_just_the_others(bias: Expression, visible: Expression, inputs: MaskInputs) -> bool:
    """Return whether the bias is 0 wherever a key counts as visible, and hides every other key."""
    found = set(terms(bias))
    if not set(terms(visible)) <= found or {type_of_result(each) for each in (visible, *found)} != {BOOL}:
        return False
    pairs = ((bounds(visible, case), bounds(bias, case)) for case in inputs.cases(found))
    return all(level == ZERO if flag == Range.of(1) else flag == ZERO and level.high <= HIDDEN for flag, level in pairs)
