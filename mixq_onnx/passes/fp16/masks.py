"""This module follows very large constants, and tells the masks among them from numbers that are meant as they stand.

A mask only has to be far below the scores that it hides, so the lowest 16-bit number can take its place.
"""

from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.rounding import MOVING
from mixq_onnx.graph.walk import is_op

_CARRYING = (
    *(*MOVING, "Cast", "CastLike", "Dropout", "ScatterND", "ScatterElements"),
    *("Add", "Sub", "Sum", "Neg", "Mul", "Div", "Min", "Max", "Clip"),
)
_FIRST_MASK_INPUT = 3  # of an attention op, after Q, K and V


@dataclass(frozen=True)
class Trail:
    """A trail is a value, and all that its size carries over to through moving, adding and scaling."""

    values: frozenset[str]
    is_mask: bool
    """Whether it ends only in a Softmax, in an attention op's mask, in a comparison, or as a bound."""


def follow(editor: Editor, start: str, extremes: tuple[float, float] = (-np.inf, np.inf)) -> Trail:
    """Return the trail of a value, whose lowest and highest numbers are `extremes`."""
    flow, results = editor.flow, {value.name for value in editor.graph.output}
    values, pending, is_mask = {start}, [start], True
    for name in pending:
        reached = list(flow.leaves_as[name])
        is_mask &= name not in results
        for node in flow.readers[name]:
            if _ignores_size(editor, node, name) or (name == start and _only_bounds(node, name, extremes)):
                continue
            if is_op(node, *_CARRYING) and not (is_op(node, "Div") and name != node.input[0]):
                reached += node.output
            else:
                is_mask = False
        pending += [other for other in dict.fromkeys(reached) if other not in values]
        values.update(reached)
    return Trail(frozenset(values), is_mask)


def additive_mask_inputs(editor: Editor) -> dict[str, Trail]:
    """Return the fp32 inputs that are added to scores as they come, and so may hold the lowest float."""
    inputs = [value.name for value in editor.model.inputs if editor.element_type(value.name) == TensorProto.FLOAT]
    trails = {name: follow(editor, name) for name in inputs}

    def is_additive(trail: Trail) -> bool:
        readers = [node for name in trail.values for node in editor.flow.readers[name]]
        is_added = any(is_op(node, "Add", "Sum") or "Attention" in node.op_type for node in readers)
        return trail.is_mask and is_added and not any(is_op(node, "Mul") for node in readers)

    return {name: trail for name, trail in trails.items() if is_additive(trail)}


def _ignores_size(editor: Editor, node: NodeProto, name: str) -> bool:
    if "Attention" in node.op_type:
        return name not in node.input[:_FIRST_MASK_INPUT]
    if is_op(node, "CastLike") and name != node.input[0]:
        return True
    return is_op(node, "Softmax", "Shape", "Size") or editor.element_type(node.output[0]) == TensorProto.BOOL


def _only_bounds(node: NodeProto, name: str, extremes: tuple[float, float]) -> bool:
    """Return whether the value is a lower bound below zero, or an upper bound above it."""
    is_lower = is_op(node, "Max") or (is_op(node, "Clip") and name in node.input[1:2])
    is_upper = is_op(node, "Min") or (is_op(node, "Clip") and name in node.input[2:])
    return (is_lower and extremes[1] <= 0) or (is_upper and extremes[0] >= 0)
