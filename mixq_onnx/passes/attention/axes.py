"""This module says where a node takes each axis of its inputs.

An axis is carried if position i of the output is computed from position i of the input, and from no other. An axis
that a node sums over, reorders or shifts is not carried, and neither is any axis of an op that isn't listed here.
"""

from typing import NamedTuple

from onnx import NodeProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.shapes.sizes import Dim
from mixq_onnx.graph.walk import RESHAPES, attributes, is_op
from mixq_onnx.ops import Attention, Linear, op_of
from mixq_onnx.ops.builder import MICROSOFT
from mixq_onnx.ops.schema import TOKENS
from mixq_onnx.ops.vectors import SEQUENCES
from mixq_onnx.passes.attention.expressions import ELEMENTWISE
from mixq_onnx.passes.attention.indexing import coordinate_axes, counted_axes

POINTWISE = (
    *(*ELEMENTWISE, "Identity", "Cast", "CastLike", "Dropout", "Clip", "Abs", "Exp", "Log", "Erf", "Tanh", "Sigmoid"),
    *("Relu", "LeakyRelu", "Elu", "Gelu", "Swish", "Softplus", "Mish", "HardSwish", "HardSigmoid", "Selu", "Celu"),
    *("Softsign", "PRelu", "Sin", "Cos", "Floor", "Ceil", "Round", "Sign", "IsNaN", "IsInf", "Xor", "Mod", "Sum"),
)
"""The ops that compute each element from the same element of their broadcast inputs."""
COPYING = ("Identity", "Transpose", "Expand", "Tile", "Slice", "Split", "Gather", "GatherND", *RESHAPES)
"""The ops whose output holds nothing but elements of their first input."""

_POINTWISE_IN_FIRST = ("Expand", "Trilu", "QuantizeLinear", "DequantizeLinear", "BatchNormalization")
_ALONG_AN_AXIS = {"Softmax": -1, "LogSoftmax": -1, "Hardmax": -1, "LpNormalization": -1, "TopK": -1}
_ALONG_AN_AXIS |= {"Split": 0, "Concat": 0, "GatherElements": 0}
_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_ROW_OPS_OF_ONNX_RUNTIME = (
    *("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", "MatMulNBits"),
    *("Gelu", "FastGelu", "BiasGelu", "QuickGelu"),
)
_OVER_IMAGES = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")


class Place(NamedTuple):
    """A place says where an earlier value's axis lies in this one. After a Reshape it may share an axis with others."""

    axis: int
    size: Dim
    stride: Dim = 1
    """How far one step moves along `axis`. The batch has the stride S in a value of shape [B*S,width]."""


def whole_axis(editor: Editor, name: str, axis: int) -> Place | None:
    """Return the place that fills an axis, or None if the axis has the size 1 and so tells no positions apart."""
    dims = editor.shapes[name].dims
    return None if dims[axis] == 1 else Place(axis % len(dims), dims[axis])


def carried(editor: Editor, node: NodeProto, index: int, output: str, place: Place) -> Place | None:
    """Return where a place in the node's input `index` lies in one of its outputs, or None if it isn't carried."""
    before, after = editor.shapes[node.input[index]], editor.shapes[output]
    if before.stem or after.stem:
        return None
    if is_op(node, *RESHAPES):
        return None if index else _reshaped(editor, place, before.dims, after.dims)
    if not index and (found := _looked_up_in_order(editor, node, place)) is not None:
        return whole_axis(editor, output, found)
    axis = _axis_map(editor, node, index, len(before.dims), len(after.dims)).get(place.axis)
    if axis is None or not 0 <= axis < len(after.dims):
        return None
    if place.size == before.dims[place.axis]:  # broadcasting may give the same size another symbol
        return whole_axis(editor, output, axis)
    return place._replace(axis=axis) if before.dims[place.axis] == after.dims[axis] else None


def reduced_axes(editor: Editor, node: NodeProto) -> set[int] | None:
    """Return the axes that a Reduce op, ArgMax or ArgMin takes away, or None if the graph doesn't fix them."""
    options, rank = attributes(node), len(editor.shapes[node.input[0]].dims)
    if is_op(node, "ArgMax", "ArgMin"):
        return {options.get("axis", 0) % rank}
    axes = editor.shapes.integers.numbers(node.input[1]) if any(node.input[1:]) else options.get("axes", ())
    if axes is None:
        return None
    return {axis % rank for axis in axes or (() if options.get("noop_with_empty_axes") else range(rank))}


def _reshaped(editor: Editor, place: Place, before: tuple[Dim, ...], after: tuple[Dim, ...]) -> Place | None:
    quotient = editor.shapes.sizes.quotient
    for axis, dim in enumerate(after):
        stride = quotient([place.stride, *before[place.axis + 1 :]], after[axis + 1 :])
        if stride and quotient([dim], [stride, place.size]):
            return Place(axis, place.size, stride)
    return None


def _looked_up_in_order(editor: Editor, node: NodeProto, place: Place) -> int | None:
    """Return the output axis that counts through a place, as in mask[arange(B)[:, None], arange(S)]."""
    if is_op(node, "GatherND") and not attributes(node).get("batch_dims"):
        axes = coordinate_axes(editor, node.input[1]) or []
        is_whole = place == whole_axis(editor, node.input[0], place.axis)
        return axes[place.axis] if is_whole and place.axis < len(axes) else None
    if is_op(node, "Gather") and place.axis == attributes(node).get("axis", 0) == 0:
        steps, dims = counted_axes(editor, node.input[1]) or {}, editor.shapes[node.input[1]].dims
        # The steps must be those of a table with one or two axes, which is laid out flat.
        if set(steps.values()) <= {1, place.stride, place.size} and len(set(steps.values())) == len(steps):
            return next((len(dims) + axis for axis, stride in steps.items() if stride == place.stride), None)
    return None


def _axis_map(editor: Editor, node: NodeProto, index: int, rank: int, new_rank: int) -> dict[int, int]:
    """Map each carried axis of an input to its axis in the output."""
    options, every = attributes(node), range(rank)

    def all_but(*axes: int) -> dict[int, int]:
        return {axis: axis + new_rank - rank for axis in every if axis not in axes and axis - rank not in axes}

    if is_op(node, "CastLike", *_POINTWISE_IN_FIRST):
        return {} if index else all_but()
    if is_op(node, *POINTWISE):
        return all_but()
    by_token = (op := op_of(node.op_type)) and op.token_inputs
    if by_token or (node.domain == MICROSOFT and node.op_type in _ROW_OPS_OF_ONNX_RUNTIME):
        return all_but(-1)
    if isinstance(op, Linear):  # It has vectors for each sequence.
        return {TOKENS: all_but(-1), SEQUENCES: {0: 0}}.get(str(op.schema.inputs[index].shape[0]), {})
    if Attention.named(node.op_type) or is_op(node, "Attention"):
        return _through_attention(node, index, rank, new_rank)
    if node.op_type == "RotaryEmbedding":
        has_tokens = index == (1 if node.domain == MICROSOFT else 3) or rank == 3  # positions, or a row for each token
        return all_but(-1) if not index else {0: 0, 1: new_rank - 2} if has_tokens and rank > 1 else {}
    if is_op(node, "MatMul", "MatMulInteger") and index < 2:
        if editor.shapes.rank(node.input[1 - index]) == 1:
            return dict(zip(all_but(-1 - index), every, strict=False))
        return all_but(-1 - index) if rank > 1 else {}
    if is_op(node, "Gemm"):
        return all_but() if index == 2 else {index ^ options.get(("transA", "transB")[index], 0): index}
    if is_op(node, "Einsum"):
        return _through_einsum(options["equation"].decode(), index)
    if is_op(node, "Gather"):
        at = options.get("axis", 0) % max(len(editor.shapes[node.input[0]].dims), 1)
        if index:
            return {} if editor.shapes[node.input[0]].stem else {axis: at + axis for axis in every}
        return {axis: axis if axis < at else axis + new_rank - rank for axis in every if axis != at}
    if is_op(node, *_ALONG_AN_AXIS):
        return all_but(options.get("axis", _ALONG_AN_AXIS[node.op_type]))
    if index:
        return {}
    if is_op(node, "Transpose"):
        return {axis: new for new, axis in enumerate(options.get("perm", every[::-1]))}
    if is_op(node, *_NORMS):
        return {axis: axis for axis in every[: options.get("axis", -1)]}
    if is_op(node, "CumSum") and (axes := editor.shapes.integers.numbers(node.input[1])):
        return all_but(*axes)
    if is_op(node, node.op_type) and node.op_type.startswith(("Reduce", "ArgM")):
        gone = reduced_axes(editor, node)
        kept = [] if gone is None else [axis for axis in every if axis not in gone]
        return dict(zip(kept, kept if rank == new_rank else every, strict=False))
    return {axis: axis for axis in _unmoved_axes(editor, node, rank)}


def _unmoved_axes(editor: Editor, node: NodeProto, rank: int) -> list[int]:
    """List the axes whose positions a Slice, Pad, Tile, Resize, convolution or pooling leaves where they are."""
    numbers, every = editor.shapes.integers.numbers, range(rank)
    if is_op(node, "Slice") and len(node.input) > 2:
        starts, _, axes, steps = [*node.input[1:], "", ""][:4]
        firsts = editor.shapes.integers.get(starts)
        if firsts is None or (named := numbers(axes) if axes else range(len(firsts))) is None:
            return []
        strides = (numbers(steps) or [0] * len(firsts)) if steps else [1] * len(firsts)
        moved = {axis % rank for axis, *run in zip(named, firsts, strides, strict=False) if run != [0, 1]}
        return [axis for axis in every if axis not in moved]
    if is_op(node, "Pad") and len(node.input) in (2, 3) and len(pads := numbers(node.input[1]) or ()) == 2 * rank:
        return [axis for axis in every if pads[axis] == pads[rank + axis] == 0]
    if is_op(node, "Tile"):
        return [axis for axis, count in enumerate(editor.shapes.integers.get(node.input[1]) or ()) if count == 1]
    if is_op(node, "Resize") and not attributes(node).get("coordinate_transformation_mode", b"").startswith(b"tf_"):
        before, after = (editor.shapes[name].dims for name in (node.input[0], node.output[0]))
        return [axis for axis in every if any(node.input[3:]) and before[axis : axis + 1] == after[axis : axis + 1]]
    if is_op(node, "Conv") and set(editor.shapes[node.input[1]].dims[2:]) == {1}:
        options = attributes(node)
        if not any(options.get("pads", ())) and set(options.get("strides", [1])) == {1}:
            return [0, *every[2:]]
    return [0] if is_op(node, *_OVER_IMAGES) else []


def _through_attention(node: NodeProto, index: int, rank: int, new_rank: int) -> dict[int, int]:
    """The batch is carried from every input. The tokens are carried from the queries, and from RoPE's tables."""
    if index and not (Attention.named(node.op_type) and rank == 3):
        return {0: 0} if rank > 2 else {}
    if Attention.named(node.op_type) and rank == 4:
        return {0: 0, 2: 1}
    return {axis: axis for axis in range(min(rank, new_rank) - 1)}


def _through_einsum(equation: str, index: int) -> dict[int, int]:
    operands, arrow, result = equation.replace(" ", "").partition("->")
    letters = operands.split(",")[index]
    if not arrow or "." in equation or len(set(letters)) < len(letters):
        return {}
    return {axis: result.index(letter) for axis, letter in enumerate(letters) if letter in result}
