"""This module proves that indices only count positions, as in transformers' mask[arange(B)[:, None], arange(S)]."""

import numpy as np

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.shapes.sizes import Dim
from mixq_onnx.graph.shapes.vectors import TYPES
from mixq_onnx.graph.walk import RESHAPES, attributes, is_op

_DEEPEST = 12
_LARGEST = 1 << 22  # elements of a constant that is read

Steps = dict[int, Dim]
"""By how much an index grows along each axis, counted from the end. Axes along which it is constant are left out."""


def counted_axes(editor: Editor, name: str, depth: int = _DEEPEST) -> Steps | None:
    """Return the steps of a tensor of indices that starts at 0 and grows evenly, or None for any other tensor."""
    shapes, node = editor.shapes, editor.flow.producer.get(name)
    if not depth or shapes[name].stem or editor.element_type(name) not in TYPES:
        return None
    if (array := editor.fixed_value(name, _LARGEST)) is not None:
        return _steps_of(array)
    if not node:
        return None
    if is_op(node, "Range"):
        return {-1: 1} if [shapes.integers.get(node.input[i]) for i in (0, 2)] == [(0,), (1,)] else None
    if is_op(node, "Add"):
        left, right = (counted_axes(editor, operand, depth - 1) for operand in node.input)
        return None if left is None or right is None or left.keys() & right.keys() else left | right
    for counting, other in (node.input, node.input[::-1]) if is_op(node, "Mul") else ():
        factor, *rest = shapes.integers.get(other) or (None,)
        if factor and not rest and (steps := counted_axes(editor, counting, depth - 1)) is not None:
            return {axis: shapes.sizes.product([stride, factor]) for axis, stride in steps.items()}
    if is_op(node, "Identity", "Cast", "Expand"):
        return counted_axes(editor, node.input[0], depth - 1)
    if is_op(node, *RESHAPES) and (steps := counted_axes(editor, node.input[0], depth - 1)) is not None:
        before, after = (_long_axes(shapes[value].dims) for value in (node.input[0], name))
        if list(before.values()) == list(after.values()):
            return {new: steps[old] for old, new in zip(before, after, strict=True) if old in steps}
    return None


def coordinate_axes(editor: Editor, name: str) -> list[int | None] | None:
    """Return, for each coordinate in the indices of a GatherND, the axis along which it counts, or None if it is 0.

    The whole result is None unless each coordinate is one or the other.
    """
    node, rank = editor.flow.producer.get(name), editor.shapes.rank(name)
    if (array := editor.fixed_value(name, _LARGEST)) is not None:
        coordinates = [_steps_of(array[..., [index]]) for index in range(array.shape[-1])]
    elif node and is_op(node, "Concat") and editor.shapes.is_last_axis(attributes(node)["axis"], name):
        coordinates = [counted_axes(editor, part) if editor.shapes.width(part) == 1 else None for part in node.input]
    else:
        return None
    known = [steps for steps in coordinates if steps is not None and list(steps.values()) in ([], [1])]
    if not rank or len(known) < len(coordinates):
        return None
    return [next((rank + axis for axis in steps), None) for steps in known]


def _steps_of(array: np.ndarray) -> Steps | None:
    if not array.size:
        return None
    steps = {axis: int(array.take(1, axis).flat[0]) for axis in _long_axes(array.shape)}
    grid = np.indices(array.shape, sparse=True)
    is_even = (array == sum(grid[axis] * stride for axis, stride in steps.items())).all()
    return {axis: stride for axis, stride in steps.items() if stride} if is_even else None


def _long_axes(dims: tuple[Dim, ...]) -> dict[int, Dim]:
    return {axis - len(dims): dim for axis, dim in enumerate(dims) if dim != 1}
