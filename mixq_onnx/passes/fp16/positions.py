"""This module finds the float arithmetic on lengths and positions.

fp16 holds whole numbers only up to 2,048, and bf16 up to 256.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum

import ml_dtypes
import numpy as np
from onnx import NodeProto, TensorProto, numpy_helper

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import dtype_of, is_lazy
from mixq_onnx.graph.walk import attributes, initializers, is_op, subgraphs


class _Kind(IntEnum):
    """A kind says what a value carries. One that is computed from several is at least the greatest of their kinds."""

    NEUTRAL = 0  # masks and small constants
    WHOLE = 1  # lengths and positions themselves
    DERIVED = 2  # ratios, angles and the like, which are computed from those alone
    ACTIVATION = 3


_WIDE_INTEGERS = {getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (16, 32, 64)}
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE)
MASK_NAME = re.compile(r"mask", re.I)
POSITION_NAME = re.compile(
    r"(?<![a-z])(position_ids|positions?$|pos$|(seq)?lens?|lengths?|offsets?|timesteps?)(?![a-z])", re.I
)
_FP16_MAX = float(np.finfo(np.float16).max)

# These take their values from their first input alone. The others give shapes, indices or a type.
_MOVING = (
    *("Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"),
    *("Slice", "Split", "Gather", "GatherElements", "GatherND", "Compress", "Trilu", "Pad"),
)
_KEEPING_WHOLE = (
    *(*_MOVING, "Concat", "Where", "ScatterND", "ScatterElements", "Add", "Sub", "Neg", "Abs", "Mod"),
    *("Min", "Max", "Clip", "Relu", "Sum", "CumSum", "ReduceSum", "ReduceMax", "ReduceMin"),
)
_ROUNDING = ("Floor", "Ceil", "Round", "Range")
BOUNDED = ("Sin", "Cos", "Tanh", "Sigmoid", "Softmax")
_PRODUCTS = ("MatMul", "Gemm", "Conv", "Einsum")
_MIXING = (
    *("Add", "Sub", "Mul", "Div", "Mod", "Concat", *_PRODUCTS),
    *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
)


def position_nodes(editor: Editor, types: Mapping[str, int], narrow: int) -> set[str]:
    """Return the outputs of the nodes that compute on lengths or positions, and of those that feed them constants.

    `types` has each value's element type, and `narrow` is the 16-bit one. A position is followed forward from the
    integer that it is made of until it meets an activation, and backward from where it is needed exactly.
    """
    analysis = _Analysis(editor, types, narrow)
    found: set[str] = set()
    for node in editor.nodes():
        if analysis.computes_on_positions(node):
            found |= {*node.output, *analysis.neutral_sources(node)}
        if analysis.needs_exact_input(node):
            found |= analysis.unlearned_sources(node)
    return found - {""}


class _Analysis:
    def __init__(self, editor: Editor, types: Mapping[str, int], narrow: int) -> None:
        top, constants = editor.graph, editor.constants
        self._types, self._flow = types, editor.flow
        self._last_whole = 2 / float(ml_dtypes.finfo(dtype_of(narrow)).eps)
        self._fills: set[str] = set()
        """Constants below fp16's range. They have to become its lowest value, and a Cast would make them infinite."""
        self._weights = {tensor.name for tensor in top.initializer if is_lazy(tensor) and _is_matrix(tensor.dims)}
        for node in editor.nodes():
            if not self._weights.isdisjoint(node.input):
                self._weights.update(name for name in node.output if name in constants)  # such as a transposed one
        self._kinds = dict.fromkeys(self._weights, _Kind.ACTIVATION)
        stored = list(initializers(top))
        stored += [node.output[0] for node in editor.nodes("Constant") if node.output[0] in constants]
        self._kinds |= {n: self._of_constant(n, constants[n].read()) for n in stored if n not in self._weights}
        self._kinds |= {value.name: self._of_input(value.name) for value in editor.model.inputs}
        while self._follow(list(editor.nodes())):
            pass

    def computes_on_positions(self, node: NodeProto) -> bool:
        read = operands(node, self._types)
        kinds = {self._kind(name) for name in read}
        if _Kind.ACTIVATION in kinds:
            return _Kind.WHOLE in kinds and is_op(node, *_MIXING) and self._fills.isdisjoint(read)
        return bool(kinds - {_Kind.NEUTRAL}) or any(self._kind(name) is _Kind.WHOLE for name in node.output if name)

    def needs_exact_input(self, node: NodeProto) -> bool:
        """At position 2,048, a rotary angle in fp16 would be off by whole radians."""
        to_integer = is_op(node, "Cast", "CastLike") and self._types.get(node.output[0]) in _WIDE_INTEGERS
        return to_integer or is_op(node, "Sin", "Cos", "Range")

    def neutral_sources(self, node: NodeProto) -> list[str]:
        """List the constant expressions and masks that reach a node, which must not be rounded on their way."""
        found, pending = [], [node]
        for reader in pending:
            for name in self._computed_floats(reader):
                if self._kind(name) is _Kind.NEUTRAL and name not in found:
                    found.append(name)
                    pending.append(self._flow.producer[name])
        return found

    def unlearned_sources(self, node: NodeProto) -> set[str]:
        """Return the node's output and every float behind it, or nothing if a weight is among them."""
        found, pending = set(node.output), [node]
        for reader in pending:
            for name in self._computed_floats(reader):
                source = self._flow.producer[name]
                if not self._weights.isdisjoint(source.input) and not is_op(source, *_MOVING):
                    return set()
                if name not in found:
                    found.add(name)
                    pending.append(source)
        return found if self._fills.isdisjoint(name for source in pending for name in source.input) else set()

    def _computed_floats(self, node: NodeProto) -> list[str]:
        return [n for n in operands(node, self._types) if n in self._flow.producer and self._types.get(n) in _FLOATS]

    def _follow(self, nodes: list[NodeProto]) -> bool:
        """Go through the nodes once. Return whether a kind changed, as it may around a subgraph."""
        before = dict(self._kinds)
        for node in nodes:
            if is_op(node, "If", "Loop", "Scan"):
                for source, target, least in connections(node):
                    self._raise(target, max(self._kind(source), least))
            elif not is_op(node, "Constant"):
                for name in node.output:
                    self._raise(name, self._of_output(node, name))
        return self._kinds != before

    def _kind(self, name: str) -> _Kind:
        return self._kinds.get(name, _Kind.NEUTRAL)

    def _raise(self, name: str, kind: _Kind) -> None:
        if name:
            self._kinds[name] = max(self._kind(name), kind)

    def _of_output(self, node: NodeProto, name: str) -> _Kind:
        kinds = {self._kind(operand) for operand in operands(node, self._types)}
        greatest, element_type = max(kinds, default=_Kind.NEUTRAL), self._types.get(name)
        sums = is_op(node, "CumSum", "ReduceSum")
        if element_type == TensorProto.BOOL:
            return _Kind.NEUTRAL
        if is_op(node, "ConstantOfShape"):
            values = [a.t for a in node.attribute if a.name == "value"]
            return max((self._of_constant(name, numpy_helper.to_array(t)) for t in values), default=_Kind.NEUTRAL)
        if element_type in _WIDE_INTEGERS:
            still_a_mask = greatest is _Kind.NEUTRAL and is_op(node, *_KEEPING_WHOLE, "Mul") and not sums
            return _Kind.NEUTRAL if still_a_mask else _Kind.WHOLE
        if element_type not in _FLOATS or not is_op(node, node.op_type) or is_op(node, *BOUNDED):
            return _Kind.ACTIVATION
        if is_op(node, *_ROUNDING) or (sums and greatest is _Kind.NEUTRAL):
            return _Kind.WHOLE
        if greatest is _Kind.WHOLE and not is_op(node, *_KEEPING_WHOLE):
            return _Kind.DERIVED
        return greatest

    def _of_input(self, name: str) -> _Kind:
        element_type = self._types.get(name)
        if element_type == TensorProto.BOOL or MASK_NAME.search(name):
            return _Kind.NEUTRAL
        named = element_type in _FLOATS and POSITION_NAME.search(name)
        return _Kind.WHOLE if element_type in _WIDE_INTEGERS or named else _Kind.ACTIVATION

    def _of_constant(self, name: str, array: np.ndarray) -> _Kind:
        if self._types.get(name) in _WIDE_INTEGERS:
            return _Kind.NEUTRAL if np.isin(array, (-1, 0, 1)).all() else _Kind.WHOLE
        if self._types.get(name) not in _FLOATS:
            return _Kind.NEUTRAL if array.dtype == bool or array.size <= 1 else _Kind.ACTIVATION
        if np.any(array < -_FP16_MAX):
            self._fills.add(name)
            return _Kind.ACTIVATION
        if array.size > 1 and array.max() > self._last_whole and np.array_equal(array, np.round(array)):
            return _Kind.WHOLE  # a stored range of positions
        return _Kind.ACTIVATION if _is_matrix(array.shape) else _Kind.NEUTRAL


def operands(node: NodeProto, types: Mapping[str, int]) -> list[str]:
    """List the inputs whose values the node's results are made of."""
    if is_op(node, "Shape", "Size", "ConstantOfShape"):
        return []
    names = list(filter(None, node.input[:1] if is_op(node, *_MOVING) else node.input))
    return [name for name in names if types.get(name) in _FLOATS] or names


def _is_matrix(shape: Sequence[int]) -> bool:
    return len([size for size in shape if size > 1]) > 1


def connections(node: NodeProto) -> Iterator[tuple[str, str, _Kind]]:
    """Yield each value that enters or leaves the bodies of an If, Loop or Scan, its name there, and its least kind.

    A value that is carried around a loop may count the steps, even if it is made of constants alone.
    """
    for body in subgraphs(node):
        inputs, outputs = ([value.name for value in side] for side in (body.input, body.output))
        if is_op(node, "Loop"):
            yield "", inputs[0], _Kind.WHOLE
            given, inputs, outputs = node.input[2:], inputs[2:], outputs[1:]
            carried = len(inputs)
        else:
            given = node.input[len(node.input) - len(inputs) :]
            carried = len(inputs) - attributes(node).get("num_scan_inputs", 0)
        for source, target in (*zip(given, inputs, strict=False), *zip(outputs, node.output, strict=False)):
            yield source, target, _Kind.NEUTRAL
        for source, target in zip(outputs[:carried], inputs, strict=False):
            yield source, target, _Kind.WHOLE
