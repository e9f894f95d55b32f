"""This module says which values of an fp32 model must be watched, and from their ranges which don't fit fp16."""

from collections.abc import Iterator, Mapping

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.experts import float_mixtures, is_float_experts, mixture_of
from mixq_onnx.graph.rounding import MOVING
from mixq_onnx.graph.schemas import element_types
from mixq_onnx.graph.walk import initializers, is_op, subgraphs
from mixq_onnx.passes.fp16.growth import NORMS
from mixq_onnx.passes.fp16.masks import Trail, additive_mask_inputs, follow
from mixq_onnx.passes.fp16.positions import BOUNDED, connections

Range = tuple[float, float]
"""The lowest and the highest finite number of a value, with 0 among them."""
Ranges = Mapping[str, Range]
"""By value. One that no sample reached has no entry."""

LARGE = float(np.finfo(np.float16).max) / 2
"""A value above this is near fp16's limit, since other inputs than the samples may take it further."""
_TINY = float(np.finfo(np.float16).smallest_normal)
ROOMY_MASK = 28672.0
"""Two masks of minus this much, and a score, still fit fp16."""
_LAST_STEP = 8.0  # Twice this, added to fp16's lowest number, gives -inf.
_PRODUCTS = ("MatMul", "Gemm", "Conv", "Einsum")


def values_to_watch(editor: Editor) -> list[str]:
    """List the fp32 values whose range only a run can show, in a model with no functions but MixQ's."""
    types = element_types(editor.model, editor.types)
    nodes = [node for node in _open_nodes(editor.graph) if _computes(node, types) and not is_op(node, *BOUNDED)]
    names = [*(value.name for value in editor.model.inputs), *(name for node in nodes for name in node.output)]
    return [name for name in names if types.get(name) == TensorProto.FLOAT and name not in editor.constants]


def values_out_of_range(editor: Editor, types: Mapping[str, int], seen: Ranges) -> set[str]:
    """Return the values that come near fp16's limit, or that are too small for it throughout. Masks are left out."""
    constants = dict(_constant_ranges(editor, types))
    trails = _trails(editor, constants)
    masks = [trail for trail in trails.values() if trail.is_mask]
    masked = {name for trail in masks for name in trail.values}
    wide = {name for trail in trails.values() if not trail.is_mask for name in trail.values}
    wide |= {name for name, found in seen.items() if (found[1] if name in masked else _peak(found)) > LARGE}
    wide |= {name for name, found in seen.items() if 0 < _peak(found) < _TINY}
    wide |= {name for name, found in constants.items() if 0 < _peak(found) < _TINY and _is_factor(editor, name)}
    overflowing = {mixture_of(name) for name, found in seen.items() if _peak(found) > LARGE}
    wide |= {node.output[0] for node in editor.nodes() if is_float_experts(node) and node.name in overflowing}
    if has_large_product(editor, seen):  # A branch that no sample took is likely to overflow as the rest does.
        wide |= set(values_to_watch(editor)) - seen.keys()
    count = -1
    while count < (count := len(wide)):
        _spread(editor, types, seen, wide)
        # Beside scores that are this large, the lowest fp16 number would hide nothing.
        wide.update(*(trail.values for trail in masks if _meets(editor, trail, wide)))
    return wide


def masks_needing_room(editor: Editor, types: Mapping[str, int], seen: Ranges) -> set[str]:
    """Return the masks that must stay above fp16's lowest number, as a score or a second mask is added to them.

    The sum would be -inf, and a query that sees no key would get NaN, unless the graph looks out for that itself.
    """
    flow, trails = editor.flow, _trails(editor, dict(_constant_ranges(editor, types, masks_only=True)))
    masks = {name: trail for name, trail in trails.items() if trail.is_mask}
    masked = {name for trail in masks.values() for name in trail.values}

    def needs_room(trail: Trail) -> bool:
        readers = [node for name in trail.values for node in flow.readers[name]]
        after = [node for softmax in readers if is_op(softmax, "Softmax") for node in flow.readers[softmax.output[0]]]
        if any(is_op(node, "IsNaN", "Equal") for node in (*readers, *after)):
            return False
        sums = [node.input for node in readers if is_op(node, "Add", "Sub", "Sum")]
        scores = [
            found for inputs in sums for x in inputs if x not in masked for found in _ranges_behind(editor, x, seen)
        ]
        replaces = any(is_op(node, "Where", "Max") and set(node.input) & seen.keys() - masked for node in readers)
        is_doubled = any(len([name for name in inputs if name in masked]) > 1 for inputs in sums)
        overflows = is_doubled or any(low <= -_LAST_STEP for low, _ in scores)
        return overflows and not replaces and all(_peak(found) < ROOMY_MASK / 4 for found in scores)

    return {name for name, trail in masks.items() if needs_room(trail)}


def _ranges_behind(editor: Editor, name: str, seen: Ranges) -> list[Range]:
    """List the range of a value, or else those of the values from which it was moved."""
    node = editor.flow.producer.get(name)
    if name in seen or not node or not is_op(node, *MOVING, "Cast"):
        return [seen[name]] if name in seen else []
    return [found for source in node.input for found in _ranges_behind(editor, source, seen)]


def has_large_product(editor: Editor, seen: Ranges) -> bool:
    """Return whether a matrix product comes near the limit. Unlike a large square, that is rare."""
    return any(_peak(seen.get(node.output[0], (0, 0))) > LARGE for node in editor.nodes(*_PRODUCTS))


def _trails(editor: Editor, constants: Ranges) -> dict[str, Trail]:
    """Return the trail of each large constant, and of each input that is an additive mask."""
    large = {name: follow(editor, name, found) for name, found in constants.items() if _peak(found) > LARGE}
    return large | additive_mask_inputs(editor)


def _open_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """Yield the nodes at any depth, but for those in the bodies of BeamSearch and its kin, which stay fp32."""
    for node in graph.node:
        yield node
        for body in subgraphs(node) if is_op(node, "If", "Loop", "Scan") else ():
            yield from _open_nodes(body)


def _computes(node: NodeProto, types: Mapping[str, int]) -> bool:
    """Return whether a node's result can have numbers that none of its fp32 inputs has."""
    if is_op(node, "Cast", "CastLike"):
        return types.get(node.input[0]) != TensorProto.FLOAT
    return not is_op(node, *MOVING, "If", "Loop", "Scan")


def _constant_ranges(
    editor: Editor, types: Mapping[str, int], *, masks_only: bool = False
) -> Iterator[tuple[str, Range]]:
    """Yield the range of each stored tensor, and of each constant that is computed from others."""
    names = list(initializers(editor.graph))
    stacks = {stack.name: stack for mixture in float_mixtures(editor.model) for stack in mixture.tensors.values()}
    for node in editor.nodes():
        if is_op(node, "ConstantOfShape") and node.attribute and types.get(node.output[0]) == TensorProto.FLOAT:
            yield node.output[0], _range_of(editor.model.weights.array(node.attribute[0].t))
        elif _computes(node, types):
            names += [name for name in node.output if name in editor.constants]
    for name in names:
        if types.get(name) == TensorProto.FLOAT and (not masks_only or follow(editor, name).is_mask):
            if stack := stacks.get(name):
                entries = (editor.model.weights.entry(stack, expert) for expert in range(stack.dims[0]))
                yield name, _range_of(np.array([_range_of(entry) for entry in entries]))
            else:
                yield name, _range_of(editor.constants[name].read())


def _range_of(array: np.ndarray) -> Range:
    low, high = float(array.min(initial=0)), float(array.max(initial=0))
    return (low, high) if np.isfinite([low, high]).all() else _range_of(array[np.isfinite(array)])


def _peak(found: Range) -> float:
    return max(-found[0], found[1])


def _is_factor(editor: Editor, name: str) -> bool:
    """An epsilon only has to stay above zero, but a factor has to keep its digits."""
    flow = editor.flow
    moved = (x for node in flow.readers[name] if is_op(node, *MOVING) for x in node.output)
    is_multiplied = any(is_op(node, "Mul", "Div", *_PRODUCTS) for node in flow.readers[name])
    return is_multiplied or any(_is_factor(editor, x) for x in moved)


def _meets(editor: Editor, mask: Trail, wide: set[str]) -> bool:
    readers = (node for name in mask.values for node in editor.flow.readers[name])
    return any(not wide.isdisjoint(node.input) for node in readers if not is_op(node, "Shape", "CastLike"))


def _spread(editor: Editor, types: Mapping[str, int], seen: Ranges, wide: set[str]) -> None:
    """Add the values that are made of wide ones, and were not seen to be small again."""
    for node in editor.nodes():
        if is_op(node, "If", "Loop", "Scan"):
            wide.update(target for source, target, _ in connections(node) if source in wide)
        elif not is_op(node, *BOUNDED, *NORMS):
            read = node.input[:1] if is_op(node, "CastLike") else node.input
            if not wide.isdisjoint(read):
                wide.update(x for x in node.output if x not in seen and types.get(x) == TensorProto.FLOAT)
