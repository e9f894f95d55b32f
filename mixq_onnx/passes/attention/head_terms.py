"""This module works out what each column of one token's Q, K or V is made of.

A column is a sum of at most two terms. A term is a column of a projection, perhaps after a norm of its head, with a
sign and perhaps times an entry of a table. Slices, reshapes and joins then only move terms about, so NumPy can follow
them, and every spelling of RoPE comes to the same array.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import NamedTuple, TypeVar

import numpy as np
from onnx import NodeProto

from mixq_onnx.graph.shapes.sizes import Dim
from mixq_onnx.graph.walk import RESHAPES, attributes, is_op
from mixq_onnx.ops.builder import MICROSOFT
from mixq_onnx.ops.heads import pairing
from mixq_onnx.ops.prologues import RMS_NORM
from mixq_onnx.passes.attention.expressions import Expression, step
from mixq_onnx.passes.attention.values import dims_of
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.norms import NORM, settings_of
from mixq_onnx.passes.patterns import View

T = TypeVar("T")

NONE = -1
TERM = np.dtype([(field, np.int32) for field in ("sign", "source", "column", "table", "entry")])
"""A sign of 0 marks an unused term. `source` and `table` are places in the lists of a `TermReader`."""

_MIXES_TOKENS = "a {} on the way to Q, K or V may mix tokens"


@dataclass(frozen=True)
class Source:
    """A source is a projection [B,S,width], as it is or after an RMSNorm of each head."""

    name: str
    epsilon: float | None = None
    gamma: tuple[float, ...] = ()
    then: "Source | None" = None
    """The source of a second stream, whose tokens follow those of this one."""


class Table(NamedTuple):
    rows: Expression
    """[B|1,S,width]."""
    width: int
    element_type: int


@dataclass(frozen=True)
class Terms:
    array: np.ndarray
    """It has the value's shape, with 1 for the batch and the tokens, and then an axis for the two terms."""
    tokens: tuple[int, int]
    """The axes of the batch and of the tokens."""

    def axis(self, given: int, node: NodeProto) -> int:
        """Return an axis along which a node works, counted from the front. It must lie within a token."""
        if (axis := given % (self.array.ndim - 1)) in self.tokens:
            raise Declined(_MIXES_TOKENS.format(node.op_type))
        return axis


class TermReader:
    """A reader follows values back to their projections, and declines any that it can't account for."""

    def __init__(self, view: View) -> None:
        """The view's width is the size of a head."""
        self._view, self._editor = view, view.editor
        self._known: dict[str, Terms] = {}
        self.sources: list[Source] = []
        self.tables: list[Table] = []

    def read(self, name: str) -> Terms:
        if (name := self._view.origin(name)) not in self._known:
            self._known[name] = self._read(name)
        return self._known[name]

    def _read(self, name: str) -> Terms:
        editor, dims = self._editor, dims_of(self._editor, name)
        node = editor.flow.producer.get(name)
        if node and node.op_type == "RotaryEmbedding":
            return self._after_rope_op(node)
        if len(dims) == 3 and isinstance(dims[2], int):
            array = np.zeros((1, 1, dims[2], 2), TERM)
            array["column"][..., 0] = range(dims[2])
            array["sign"][..., 0], array["source"], array["table"] = 1, _place(self.sources, Source(name)), NONE
            return Terms(array, (0, 1))
        if not node:
            raise Declined("Q, K or V doesn't come from a projection")
        if normed := self._after_norm(name):
            return normed
        if is_op(node, "Add", "Sub"):
            return self._sum(node)
        if is_op(node, "Mul"):
            return self._product(node)
        if is_op(node, "Neg"):
            return _negated(self.read(node.input[0]))
        if is_op(node, "Concat"):
            parts = self._alike(node)
            if len(parts) == 2 and attributes(node)["axis"] % len(dims) == parts[0].tokens[1]:
                return self._joined(*parts)
            axis = parts[0].axis(attributes(node)["axis"], node)
            return replace(parts[0], array=np.concatenate([part.array for part in parts], axis))
        if is_op(node, "Transpose", "Slice", "Split", "Gather", *RESHAPES):
            return self._moved(node, name)
        raise Declined(f"a {node.op_type} stands between its projections and Q, K or V")

    def _moved(self, node: NodeProto, name: str) -> Terms:
        terms, options, shapes = self.read(node.input[0]), attributes(node), self._editor.shapes
        array, dims = terms.array, dims_of(self._editor, name)
        if node.op_type == "Transpose":
            order = list(options.get("perm", range(len(dims))[::-1]))
            batch, tokens = map(order.index, terms.tokens)
            return Terms(array.transpose(*order, len(order)), (batch, tokens))
        if node.op_type == "Split":
            axis = terms.axis(options.get("axis", 0), node)
            bounds = np.cumsum([_fixed(dims_of(self._editor, part)[axis]) for part in node.output[:-1]], dtype=int)
            return replace(terms, array=np.split(array, bounds, axis)[list(node.output).index(name)])
        if node.op_type == "Slice":
            starts, ends, axes, steps = (self._numbers(given) for given in [*node.input[1:], "", ""][:4])
            for start, end, given, stride in zip(
                starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
            ):
                if stride < 1:
                    raise Declined("a Slice on the way to Q, K or V runs backwards")
                array = array[(*[slice(None)] * terms.axis(given, node), slice(start, end, stride))]
            return replace(terms, array=array)
        if node.op_type == "Gather":
            axis, rank = terms.axis(options.get("axis", 0), node), shapes.rank(node.input[1])
            indices = self._editor.fixed_value(node.input[1], array.size)
            if (
                indices is None
                or rank is None
                or not np.all((-array.shape[axis] <= indices) & (indices < array.shape[axis]))
            ):
                raise Declined("a Gather on the way to Q, K or V has no fixed indices")
            batch, tokens = (place + (rank - 1) * (place > axis) for place in terms.tokens)
            return Terms(array.take(indices, axis), (batch, tokens))
        return self._reshaped(terms, node, dims_of(self._editor, node.input[0]), dims)

    def _reshaped(self, terms: Terms, node: NodeProto, old: Sequence[Dim], new: Sequence[Dim]) -> Terms:
        """Find the axes of the batch and the tokens again: as much must lie before and between them as did."""

        def runs(dims: Sequence[Dim], first: int, second: int) -> list[Dim]:
            parts = dims[:first], [dims[first]], dims[first + 1 : second], [dims[second]], dims[second + 1 :]
            return [self._editor.shapes.sizes.product(part) for part in parts]

        for places in combinations(range(len(new)), 2):
            if runs(new, *places) == runs(old, *sorted(terms.tokens)):
                shape = [1 if axis in places else _fixed(dim) for axis, dim in enumerate(new)]
                return Terms(
                    terms.array.reshape(*shape, 2),
                    places if terms.tokens[0] < terms.tokens[1] else (places[1], places[0]),
                )
        raise Declined(_MIXES_TOKENS.format(node.op_type))

    def _joined(self, first: Terms, second: Terms) -> Terms:
        """Follow two streams whose tokens are put end to end. Each must be one source, and both be cut alike."""
        arrays = first.array, second.array
        own, others = (array["column"][..., 0] for array in arrays)
        if not all(map(is_plain, arrays)) or not np.array_equal(own, others):
            raise Declined("it joins two streams whose heads differ")
        one, other = (self.sources[array["source"].flat[0]] for array in arrays)
        if one.then or other.then:
            raise Declined("it joins more than two streams")
        array = first.array.copy()
        array["source"] = _place(self.sources, replace(one, then=other))
        return replace(first, array=array)

    def _sum(self, node: NodeProto) -> Terms:
        left, right = self._alike(node)
        if left.array.shape != right.array.shape or any(part.array["sign"][..., 1].any() for part in (left, right)):
            raise Declined("it adds more to Q, K or V than RoPE does")
        right = _negated(right) if node.op_type == "Sub" else right
        return replace(left, array=np.stack([left.array[..., 0], right.array[..., 0]], -1))

    def _product(self, node: NodeProto) -> Terms:
        """Of the two operands, the table is the one that is broadcast. A wrong guess is declined later."""
        editor, dims = self._editor, dims_of(self._editor, node.output[0])
        heads, factor = sorted(
            node.input, key=lambda name: (dims_of(editor, name) != dims, bool(self._view.node(name, "Unsqueeze")))
        )
        terms = self.read(heads)
        array, (table, entries) = terms.array.copy(), self._table(factor, terms.tokens, dims)
        if dims_of(editor, heads) != dims or (array["table"] != NONE).any():
            raise Declined("it multiplies Q, K or V by more than RoPE does")
        array["table"], array["entry"] = _place(self.tables, table), entries[..., None]
        return replace(terms, array=array)

    def _table(self, name: str, tokens: tuple[int, int], dims: Sequence[Dim]) -> tuple[Table, np.ndarray]:
        """Return a factor as a table, and its entries' numbers in the shape in which they are broadcast."""
        # A table that is widened for the product is taken from before that.
        forms = self._view.forms(name)
        name = next((form for form in forms if self._editor.element_type(form) == self._view.precision), forms[-1])
        given = dims_of(self._editor, name)
        added = len(dims) - len(given)
        own = (1,) * added + given
        wide = [axis for axis, dim in enumerate(own) if axis not in tokens and dim != 1]
        if (
            len(wide) != 1
            or not tokens[0] < tokens[1] < wide[0]
            or tokens[1] < added
            or own[tokens[1]] == 1 != dims[tokens[1]]
        ):
            raise Declined("it multiplies Q, K or V by something other than a table with a row for each token")
        spare = tuple(axis - added for axis in range(added, len(dims)) if axis not in (*tokens, *wide))
        table: Expression = step("Squeeze", name, spare) if spare else name
        # Each block has its own Unsqueeze of a table that they all share.
        if (node := self._editor.made_by(name, self._view.beside, "Unsqueeze")) and tuple(
            sorted(axis % len(given) for axis in self._numbers(node.input[1]))
        ) == spare:
            table = node.input[0]
        if tokens[0] < added:
            table = step("Unsqueeze", table, (0,))
        shape = [_fixed(own[axis]) if axis in wide else 1 for axis in range(len(dims))]
        return Table(table, shape[wide[0]], self._editor.element_type(name)), np.arange(shape[wide[0]]).reshape(shape)

    def _after_norm(self, name: str) -> Terms | None:
        """Return the terms of a value if it is an RMSNorm of whole heads."""
        view, size = self._view, self._view.width
        if not (found := view.match(NORM, name)):
            return None
        epsilon, gamma, beta = settings_of(view, found)
        if found["prologue"] != RMS_NORM or beta.any():
            raise Declined("the norm of its heads is no RMSNorm")
        terms = self.read(found["x"])
        array = terms.array.copy()
        first, source = array[..., 0], self.sources[array["source"].flat[0]]
        is_whole = (
            array.shape[-2] == size
            and (first["column"] == first["column"][..., :1] // size * size + np.arange(size)).all()
        )
        if not is_whole or not is_plain(array) or source.gamma or source.then:
            raise Declined("a norm on the way to Q or K is not one of each head as it was projected")
        normed = Source(source.name, epsilon, tuple(np.broadcast_to(gamma, size)))
        array["source"] = _place(self.sources, normed)
        return replace(terms, array=array)

    def _after_rope_op(self, node: NodeProto) -> Terms:
        """Follow ONNX's RotaryEmbedding or ONNX Runtime's, which takes the positions before the tables."""
        editor, options, size = self._editor, attributes(node), self._view.width
        x, others = node.input[0], [*node.input[1:], ""]
        positions, cos, sin = others[:3] if node.domain == MICROSOFT else (others[2], *others[:2])
        terms, half = self.read(x), _fixed(dims_of(editor, cos)[-1])
        width = _fixed(dims_of(editor, x)[-1])
        by_head = terms.tokens == (0, 2) and terms.array.ndim == 5
        own_size = width if by_head else width // options["num_heads"] if options.get("num_heads") else 2 * half
        if (
            not (by_head or (terms.tokens == (0, 1) and terms.array.ndim == 4))
            or own_size != size
            or (options.get("rotary_embedding_dim") or size) != 2 * half
            or options.get("is_packed_batching")
            or options.get("scale", 1) != 1
            or (
                positions
                and not (
                    editor.shapes.rank(positions) == 2
                    and dims_of(editor, positions)[1] == dims_of(editor, x)[terms.tokens[1]]
                )
            )
            or not is_plain(terms.array)
        ):
            raise Declined("its RotaryEmbedding doesn't turn each head by a position for each token")
        heads = terms.array.reshape(-1, size, 2).copy()
        partners, signs = pairing(2 * half, bool(options.get("interleaved")))
        turned = heads[:, : 2 * half]
        turned[..., 1] = turned[:, partners, 0]
        turned["sign"][..., 1] = signs
        for place, name in enumerate((cos, sin)):
            table = Table(step("Gather", name, positions) if positions else name, half, editor.element_type(name))
            turned["table"][..., place] = _place(self.tables, table)
        pairs = np.arange(2 * half) // 2 if options.get("interleaved") else np.arange(2 * half) % half
        turned["entry"] = pairs[:, None]
        return replace(terms, array=heads.reshape(terms.array.shape))

    def _alike(self, node: NodeProto) -> list[Terms]:
        parts = [self.read(name) for name in node.input]
        if len({(part.tokens, part.array.ndim) for part in parts}) > 1:
            raise Declined(_MIXES_TOKENS.format(node.op_type))
        return parts

    def _numbers(self, name: str) -> tuple[int, ...]:
        if (numbers := self._editor.shapes.integers.numbers(name) if name else ()) is None:
            raise Declined("the graph doesn't fix how its heads are cut")
        return numbers


def is_plain(array: np.ndarray) -> bool:
    """Return whether each column is just a column of one and the same source."""
    first = array[..., 0]
    is_single = (first["sign"] == 1).all() and not array["sign"][..., 1].any()
    return bool(is_single and (first["table"] == NONE).all() and len(np.unique(first["source"])) <= 1)


def _negated(terms: Terms) -> Terms:
    array = terms.array.copy()
    array["sign"] *= -1
    return replace(terms, array=array)


def _place(items: list[T], item: T) -> int:
    """Return an item's place in a list, to which it is added if need be."""
    if item not in items:
        items.append(item)
    return items.index(item)


def _fixed(dim: Dim) -> int:
    if not isinstance(dim, int):
        raise Declined("the graph doesn't fix how its heads are cut")
    return dim
