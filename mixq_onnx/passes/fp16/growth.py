"""This module finds the values that grow with the length of the input, which short samples can't show.

Each value gets the power of the length with which it may grow. A sum over the tokens adds 1 to it, a root halves it,
and a division subtracts. So a sum has 1, and the mean that is made of it has 0 again.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from onnx import NodeProto, TensorProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.rounding import MOVING
from mixq_onnx.graph.shapes.sizes import Dim
from mixq_onnx.graph.types import declared_dims
from mixq_onnx.graph.walk import attributes, is_op, subgraphs
from mixq_onnx.passes.fp16.masks import follow
from mixq_onnx.passes.fp16.positions import BOUNDED, MASK_NAME, POSITION_NAME, connections, operands

NORMS = (
    *("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization", "LpNormalization"),
    *("InstanceNormalization", "GroupNormalization", "MeanVarianceNormalization"),
)
_SUMS = {
    **dict.fromkeys(("ReduceSum", "ReduceL1", "ReduceSumSquare", "CumSum"), 1.0),
    **{"ReduceL2": 0.5, "ReduceProd": math.inf, "CumProd": math.inf},
}
_INNER_SUMS = ("ReduceMean", "ReduceLogSum", "ReduceLogSumExp", "LpNormalization")
_KEEPING_WEIGHTS = (*MOVING, "Cast", "CastLike", "Dropout", "Mul")


class _Growth(NamedTuple):
    power: float = 0
    is_sum: bool = False
    """Whether it comes from a sum of activations. Otherwise it is a length, or is made of lengths."""


def growing_values(editor: Editor, types: Mapping[str, int], positions: set[str]) -> set[str]:
    """Return the sums over a length, and what is made of them until a division or a norm makes it small again.

    `positions` has the outputs of the nodes that compute on lengths.
    """
    return _Analysis(editor, types, positions).growing()


def inner_sums(editor: Editor, types: Mapping[str, int]) -> set[str]:
    """Return the outputs of the nodes that sum over a length on their way to a small result, as a mean does."""
    analysis = _Analysis(editor, types, set())
    return {node.output[0] for node in editor.nodes(*_INNER_SUMS) if analysis.reduces_tokens(node)}


class _Analysis:
    def __init__(self, editor: Editor, types: Mapping[str, int], positions: set[str]) -> None:
        self._editor, self._types, self._positions = editor, types, positions
        inputs = editor.model.inputs
        self._growth = {value.name: _Growth(1) for value in inputs if POSITION_NAME.search(value.name)}
        by_token = [v for v in inputs if MASK_NAME.search(v.name) or types.get(v.name) != TensorProto.FLOAT]
        self._padded_lengths = {dim for value in by_token for dim in declared_dims(value.type)[1:]} - {1}
        """A fixed axis of tokens is a length too, since the samples may have been mostly padding."""
        self._weights: set[str] = set()
        """Those that sum to 1, as attention's do."""

    def growing(self) -> set[str]:
        for node in self._editor.graph.node:
            self._visit(node)
        return {name for name, growth in self._growth.items() if growth.is_sum and not growth.power <= 0}

    def reduces_tokens(self, node: NodeProto) -> bool:
        """A last axis of unknown size is taken for the columns, over which a norm runs."""
        shapes, axes = self._editor.shapes, self._axes(node)
        over_columns = bool(axes) and all(shapes.is_last_axis(axis, node.input[0]) for axis in axes)
        return not over_columns and self._reduces_a_length(node)

    def _visit(self, node: NodeProto) -> None:
        if is_op(node, "If", "Loop", "Scan"):
            self._visit_bodies(node)
            return
        read = operands(node, self._types)
        given = [self._growth.get(name, _Growth()) for name in read]
        is_length = not self._positions.isdisjoint(node.output) or TensorProto.FLOAT not in map(self._types.get, read)
        added = self._added_power(node)
        is_sum = any(growth.is_sum for growth in given) or bool(added and not is_length)
        is_normalized = is_op(node, "Softmax") or (is_op(node, "Div") and given[-1].power > 0)
        if is_normalized or (is_op(node, *_KEEPING_WEIGHTS) and self._scales_weights(node, read)):
            self._weights.update(node.output)
        if (is_sum or is_length) and (power := self._power(node, [growth.power for growth in given]) + added):
            floats = [name for name in node.output if self._types.get(name) != TensorProto.BOOL]
            self._growth |= dict.fromkeys(floats, _Growth(power, is_sum))

    def _scales_weights(self, node: NodeProto, read: list[str]) -> bool:
        has_weights = not self._weights.isdisjoint(read)
        return has_weights or (is_op(node, "Mul") and any(self._growth.get(x, _Growth()).power < 0 for x in read))

    def _visit_bodies(self, node: NodeProto) -> None:
        def connect() -> None:
            self._growth |= {to: self._growth[name] for name, to, _ in connections(node) if name in self._growth}

        connect()
        self._growth |= dict.fromkeys(self._accumulators(node), _Growth(1, is_sum=True))
        for body in subgraphs(node):
            for inner in body.node:
                self._visit(inner)
        connect()

    def _accumulators(self, loop: NodeProto) -> Iterator[str]:
        """Yield the values that a loop carries, and to which each step adds."""
        inputs = {value.name for body in subgraphs(loop) for value in body.input}
        for result, carried, _ in connections(loop):
            node = self._editor.flow.producer.get(result) if carried in inputs else None
            while node and is_op(node, "Identity"):
                node = self._editor.flow.producer.get(node.input[0])
            is_float = self._types.get(carried) == TensorProto.FLOAT
            if is_float and node and is_op(node, "Add", "Sub", "Sum") and carried in node.input:
                yield carried

    def _power(self, node: NodeProto, powers: list[float]) -> float:
        """Return the power that a node's result has from its operands."""
        if is_op(node, "Shape", "Size"):
            return 1
        if not any(powers) or is_op(node, *BOUNDED, *NORMS, "Log", "Erf", "Sign", "ArgMax", "ArgMin"):
            return 0
        if is_op(node, "Mul", "MatMul", "Einsum", "Gemm"):
            return max([sum(powers[:2]), *powers[2:]])
        if is_op(node, "Div"):
            return powers[0] - powers[1]
        if is_op(node, "Pow"):
            exponent = self._editor.fixed_value(node.input[1], 1)
            return math.inf if exponent is None else powers[0] * float(exponent.item())
        factors = {"Sqrt": 0.5, "Reciprocal": -1, "ReduceSumSquare": 2, "Exp": math.inf}
        return max(powers) * factors.get(node.op_type, 1)

    def _added_power(self, node: NodeProto) -> float:
        if is_op(node, *_SUMS):
            return _SUMS[node.op_type] if self._reduces_a_length(node) else 0
        if not is_op(node, "MatMul", "Einsum") or any(name in self._editor.constants for name in node.input):
            return 0
        is_attention = not self._weights.isdisjoint(node.input) or self._gives_scores(node)
        return float(not is_attention and any(map(self._is_length, self._contracted(node))))

    def _gives_scores(self, node: NodeProto) -> bool:
        """The size of a head is often unknown, but is no length."""
        values = follow(self._editor, node.output[0]).values
        return any(is_op(reader, "Softmax") for name in values for reader in self._editor.flow.readers[name])

    def _contracted(self, node: NodeProto) -> list[Dim]:
        """Return the size of each axis that a product sums over. A fixed size, from either side, settles it."""
        shapes = [self._editor.shapes[name] for name in node.input]
        if is_op(node, "MatMul"):
            left, right = shapes
            sizes = [[left.dims[-1], *([] if right.stem else right.dims[-2:][:1])]]
        else:
            terms, arrow, result = attributes(node)["equation"].decode().replace(" ", "").partition("->")
            by_letter: dict[str, list[Dim]] = {}
            for term, shape in zip(terms.split(","), shapes, strict=False):
                first, _, last = term.partition("...")
                known = dict(zip(first, () if shape.stem else shape.dims, strict=False))
                known |= zip(reversed(last or first), reversed(shape.dims), strict=False) if "." not in term[-1] else ()
                for letter in first + last:
                    by_letter.setdefault(letter, []).append(known.get(letter, "?"))
            sizes = [dims for x, dims in by_letter.items() if (x not in result if arrow else len(dims) > 1)]
        return [next((dim for dim in dims if isinstance(dim, int)), dims[0]) for dims in sizes]

    def _reduces_a_length(self, node: NodeProto) -> bool:
        shape, axes = self._editor.shapes[node.input[0]], self._axes(node)
        if shape.stem:
            return axes != [-1] or self._is_length(shape.dims[-1])
        return any(self._is_length(shape.dims[axis]) for axis in axes or range(len(shape.dims)))

    def _axes(self, node: NodeProto) -> list[int]:
        """Return the axes that a node reduces. There are none if it takes all, or if they aren't known."""
        if is_op(node, "LpNormalization"):
            return [attributes(node).get("axis", -1)]
        if any(node.input[1:]):
            axes = self._editor.fixed_value(node.input[1], 16)
            return [] if axes is None else [int(axis) for axis in axes.ravel()]
        return list(attributes(node).get("axes", ()))

    def _is_length(self, dim: Dim) -> bool:
        return isinstance(dim, str) or dim in self._padded_lengths
