"""This module proves that a value depends only on where key j lies beside query i.

A causal triangle has one number where j <= i + Sk - Sq, and another elsewhere. A band has its edges at other distances.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.shapes.sizes import Dim
from mixq_onnx.graph.walk import attributes, is_op
from mixq_onnx.passes.attention.block import Extent
from mixq_onnx.passes.attention.expressions import Band

# Each comparison as `first - second <= margin`: whether it says the opposite, and the margin.
COMPARISONS = {"LessOrEqual": (False, 0), "Less": (False, -1), "Greater": (True, 0), "GreaterOrEqual": (True, -1)}
_SAME_ELEMENTS = ("Identity", "Squeeze", "Unsqueeze", "Reshape", "Transpose")
_WIDE = (TensorProto.INT64, TensorProto.INT32)
_DEEPEST = 12
_QUERY, _KEY = "place of the query", "place of the key"

_Sum = Counter[Dim]
"""How many times each symbol is added. The key 1 holds the constant."""


@dataclass(frozen=True)
class _Positions:
    """These are the numbers start, start + 1, and so on up to stop."""

    start: _Sum
    stop: _Sum


class Triangles:
    def __init__(self, editor: Editor, extent: Extent | None) -> None:
        self._editor, self._extent = editor, extent

    def of_constant(self, array: np.ndarray) -> tuple[float, float] | None:
        rows, columns = array.shape[-2:] if array.ndim > 1 else (0, 0)
        if not self._extent or (rows, columns) != (self._extent.queries, self._extent.keys) or not 1 < rows <= columns:
            return None
        seen, hidden = array.flat[0], array.flat[columns - 1]
        wanted = np.where(np.tri(rows, columns, columns - rows, bool), seen, hidden)
        return (seen.item(), hidden.item()) if (array == wanted).all() else None

    def of_trilu(self, node: NodeProto, fill: float) -> tuple[float, float] | None:
        """`fill` is every element of its input."""
        upper, dims = attributes(node).get("upper", 1), self._editor.shapes[node.output[0]].dims
        diagonal = self._sum(node.input[1]) if any(node.input[1:]) else _Sum()
        if len(dims) < 2 or not self._is_causal(_combined([diagonal], [_of(upper)]), _of(dims[-2]), _of(dims[-1])):
            return None
        return (0, fill) if upper else (fill, 0)

    def of_comparison(self, node: NodeProto) -> tuple[float, float] | None:
        if not is_op(node, *COMPARISONS):
            return None
        axes, (opposite, margin) = list(map(self._axis, node.input)), COMPARISONS[node.op_type]
        first, second = map(self._positions, node.input)
        if axes == [-2, -1]:
            first, second, opposite, margin = second, first, not opposite, -1 - margin
        elif axes != [-1, -2]:
            return None
        if not first or not second:
            return None
        offset = _combined([second.start, _of(margin)], [first.start])
        queries, keys = (_combined([positions.stop], [positions.start]) for positions in (second, first))
        return (not opposite, opposite) if self._is_causal(offset, queries, keys) else None

    def band_of_constant(self, array: np.ndarray) -> Band | None:
        if not self._is_square(array.shape) or (length := array.shape[-1]) < 2:
            return None
        first, ahead = array.reshape(-1, length, length)[0], np.arange(length) - np.arange(length)[:, None]
        within, beyond = first[0, 0], first.flat[np.argmax(first != first[0, 0])]
        distances = ahead[first == within]
        low, high = int(distances.min()), int(distances.max())
        is_band = (array == np.where((low <= ahead) & (ahead <= high), within, beyond)).all()
        return Band(low, high, within.item(), beyond.item()) if is_band else None

    def band_of_trilu(self, node: NodeProto, fill: float) -> Band | None:
        diagonal = self._sum(node.input[1]) if any(node.input[1:]) else _Sum()
        if set(diagonal) - {1} or not self._is_square(self._editor.shapes[node.output[0]].dims):
            return None
        low, high = (diagonal[1], math.inf) if attributes(node).get("upper", 1) else (-math.inf, diagonal[1])
        return Band(low, high, fill, 0)

    def band_of_comparison(self, node: NodeProto) -> Band | None:
        """Follow a comparison of sums of positions, or of the absolute value of one with a number.

        Beside a cache there are more keys than queries, and the last query is at the last key.
        """
        if not is_op(node, *COMPARISONS) or not self._extent:
            return None
        (opposite, margin), (first, second) = COMPARISONS[node.op_type], node.input
        absolute = self._editor.made_by(first, node, "Abs")
        from_end = not self._is_square(self._editor.shapes[node.output[0]].dims)
        left, right = (self._linear(name, from_end) for name in (absolute.input[0] if absolute else first, second))
        if left is None or right is None or (absolute and set(right) - {1}):
            return None
        tested = left if absolute else _combined([left], [right])
        sign, limit = tested[_KEY], margin + (right[1] if absolute else 0)
        is_distance = set(tested) <= {1, _KEY, _QUERY} and sign in (1, -1) and tested[_QUERY] == -sign
        if not is_distance or (absolute and limit < 0):
            return None
        # Now sign * (j - i) + tested[1] is at most the limit, and if absolute, at least its negative.
        edges = sorted(sign * (edge - tested[1]) for edge in (-limit if absolute else -math.inf, limit))
        return Band(edges[0], edges[1], not opposite, opposite)

    def _is_square(self, dims: Sequence[Dim]) -> bool:
        extent = self._extent
        return bool(extent and extent.keys != 1 and (*dims[-2:], extent.queries) == (extent.keys,) * 3)

    def _linear(self, name: str, from_end: bool, depth: int = _DEEPEST) -> _Sum | None:
        """Return a value as a sum of the query's place, the key's place and sizes, or None if it is none."""
        editor, node = self._editor, self._editor.flow.producer.get(name)
        if editor.element_type(name) not in _WIDE or editor.shapes.rank(name) is None:
            return None
        if set(editor.shapes[name].dims) <= {1}:
            return self._sum(name)
        if (axis := self._axis(name)) in (-2, -1) and (positions := self._positions(name)):
            return _combined([positions.stop if from_end else positions.start, _of(_KEY if axis == -1 else _QUERY)], [])
        if not depth or not node or not is_op(node, "Add", "Sub"):
            return None
        left, right = (self._linear(operand, from_end, depth - 1) for operand in node.input)
        if left is None or right is None:
            return None
        return _combined([left, right], []) if node.op_type == "Add" else _combined([left], [right])

    def counts_from_zero(self, name: str) -> bool:
        positions = self._positions(name)
        return positions is not None and not positions.start

    def _is_causal(self, offset: _Sum, queries: _Sum, keys: _Sum) -> bool:
        """Return whether `j <= i + offset`, in a matrix of this size, ends in the last key and hides no whole row."""
        if not self._extent or _of(1) in (queries, keys) or any(count < 0 for count in offset.values()):
            return False
        block = _of(self._extent.queries), _of(self._extent.keys)
        return any(offset == _combined([columns], [rows]) for rows, columns in ((queries, keys), block))

    def _axis(self, name: str) -> int | None:
        """Return the only axis that is longer than 1, counted from the end."""
        shape = self._editor.shapes[name]
        long = [axis - len(shape.dims) for axis, dim in enumerate(shape.dims) if dim != 1]
        return long[0] if len(long) == 1 and not shape.stem else None

    def _positions(self, name: str, depth: int = _DEEPEST) -> _Positions | None:
        if not depth or not (node := self._editor.flow.producer.get(name)):
            return None
        if self._keeps_elements(node):
            return self._positions(node.input[0], depth - 1)
        if is_op(node, "Range") and self._sum(node.input[2]) == _of(1):
            return _Positions(self._sum(node.input[0]), self._sum(node.input[1]))
        for counting, shift in (node.input, reversed(node.input)) if is_op(node, "Add") else ():
            shape = self._editor.shapes[shift]
            if set(shape.dims) <= {1} and (found := self._positions(counting, depth - 1)):
                return _Positions(*(_combined([end, self._sum(shift)], []) for end in (found.start, found.stop)))
        return None

    def _sum(self, name: str, depth: int = _DEEPEST) -> _Sum:
        """Return a single number as a sum of sizes. What can't be followed is a symbol of its own."""
        elements, node = self._editor.shapes.integers.get(name), self._editor.flow.producer.get(name)
        if depth and node and is_op(node, "Add", "Sub"):
            left, right = (self._sum(operand, depth - 1) for operand in node.input)
            return _combined([left, right], []) if node.op_type == "Add" else _combined([left], [right])
        if depth and node and self._keeps_elements(node):
            return self._sum(node.input[0], depth - 1)
        return _of(elements[0] if elements and elements[0] is not None else f"value {name}")

    def _keeps_elements(self, node: NodeProto) -> bool:
        """Return whether a node keeps its input's elements, which a cast to a narrow type would not."""
        return is_op(node, *_SAME_ELEMENTS) or (is_op(node, "Cast") and attributes(node)["to"] in _WIDE)


def _of(dim: Dim) -> _Sum:
    return _combined([Counter({1: dim} if isinstance(dim, int) else {dim: 1})], [])


def _combined(added: list[_Sum], subtracted: list[_Sum]) -> _Sum:
    total = _Sum()
    for part in added:
        total.update(part)
    for part in subtracted:
        total.subtract(part)
    return _Sum({symbol: count for symbol, count in total.items() if count})
