"""This pass gives one kernel to the bias of disentangled attention, as in DeBERTa.

The graph multiplies every query and every key by a whole table, and then picks a product for each pair of tokens by
their distance. The pass runs on fused attention, which then also reads Q, K and V as their layer writes them.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from mixq_onnx.graph.model import dtype_of
from mixq_onnx.graph.walk import RESHAPES, attributes, is_op
from mixq_onnx.ops import Attention
from mixq_onnx.ops.distance_scores import HEAD_SIZES, DistanceScores
from mixq_onnx.passes.attention.block import Extent
from mixq_onnx.passes.attention.distances import MOST_TOKENS, find_distances
from mixq_onnx.passes.attention.expressions import step
from mixq_onnx.passes.attention.layouts import AXES
from mixq_onnx.passes.attention.rule import AttentionRule
from mixq_onnx.passes.attention.tracing import FormReader, Operand
from mixq_onnx.passes.attention.values import dims_of
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.patterns import Pattern, View, constant, node, value
from mixq_onnx.passes.rule import key_of

_FARTHEST = 4096  # The tables get a row for every distance up to the last that picks a new one.
_LARGEST_TABLE = 1 << 24

# A padded query has all its keys hidden alike, and so gets the mean of the values. That needs `replacing` in fp16.
_BEFORE, _AFTER = Attention("separate", "bias"), Attention("packed", "bias", replacing=True)
_BIAS = node("Where", value("hidden"), constant("fill"), value("one") + value("other"))
_TILED = node("Tile", value("table"), value("repeats"))
_PICKED = node("GatherElements", node("MatMul", value("tokens"), value("columns")), value("index"))


class _Rearranged(NamedTuple):
    """This says that a stack of matrices is `scale` times an earlier one, each transposed or not."""

    source: str
    scale: float = 1.0
    is_transposed: bool = False


class _Term(NamedTuple):
    """A term is the product of each token with the row of a table that its distance picks."""

    table: np.ndarray
    """[H,N,D], with every factor."""
    rows: np.ndarray
    """By the token's place less the other's. Negative ones count from the end."""

    @property
    def reach(self) -> int:
        """Return the distance beyond which the row no longer changes."""
        both_ways = np.stack([self.rows[:MOST_TOKENS], self.rows[-np.arange(MOST_TOKENS)]])
        return int(np.flatnonzero(np.diff(both_ways).any(0)).max(initial=-1)) + 1


class _Plan(NamedTuple):
    projections: list[str]
    scale: float
    hidden: str
    fill: float
    terms: list[_Term]
    """That of the queries, and that of the keys."""


@dataclass
class TakeDistanceScores(AttentionRule[_Plan]):
    kind = "bias by distance"

    def find(self) -> Iterator[NodeProto]:
        for each in self.editor.nodes():
            view = View(self.editor, each)
            found = each.op_type == _BEFORE.name and view.match(_BIAS, each.input[3])
            if found and view.node(self._rearranged(view, found["one"]).source, "GatherElements"):
                yield each

    def check(self, attention: NodeProto) -> _Plan:
        editor, view, options = self.editor, View(self.editor, attention), attributes(attention)
        batch, heads, length, size = dims = dims_of(editor, attention.input[0])
        if options["dtype"] == TensorProto.FLOAT:
            raise Declined("it is fp32", "quantize with --dtype fp16")
        if size not in HEAD_SIZES or any(dims_of(editor, name) != dims for name in attention.input[1:3]):
            raise Declined(f"Q, K and V don't all have one shape, with heads of one of {HEAD_SIZES} columns")
        found = self._match(view, _BIAS, attention.input[3])
        if dims_of(editor, found["hidden"]) != (batch, 1, length, length):
            raise Declined("its mask is not [batch, 1, tokens, tokens]")
        forms = FormReader(editor, Extent(batch, int(heads), length, length, int(size)), options["dtype"])
        q, k, v = (forms.projection(Operand(name, attention, AXES["heads"], dims)) for name in attention.input[:3])
        sides = sorted(
            (self._rearranged(view, found[role]) for role in ("one", "other")), key=lambda x: x.is_transposed
        )
        if [side.is_transposed for side in sides] != [False, True] or v.scale != 1:
            raise Declined("it is not one term for the queries and one for the keys")
        if any(dims_of(editor, found[role])[1:] != (heads, length, length) for role in ("one", "other")):
            raise Declined("its terms are not [batch, heads, tokens, tokens]")
        terms = [self._term(view, forms, side, own.name, dims) for side, own in zip(sides, (q, k), strict=True)]
        scale = options["scale"] * q.scale * k.scale
        return _Plan([q.name, k.name, v.name], scale, found["hidden"], float(found["fill"][0]), terms)

    def replace(self, attention: NodeProto, plan: _Plan) -> str:
        editor, key, options = self.editor, key_of(attention), attributes(attention)
        dtype, reach = dtype_of(options["dtype"]), max(term.reach for term in plan.terms)
        picked = (term.table[:, term.rows[np.arange(-reach, reach + 1)]] for term in plan.terms)
        tables = [editor.store(f"{key}.by_distance", table.astype(dtype)) for table in picked]
        options |= {"reach": reach, "fill": plan.fill, "scale": plan.scale}
        scores, (result,) = DistanceScores(), attention.output
        qkv, hidden = self._projections.packed(plan.projections), step("Cast", plan.hidden, to=TensorProto.INT8)
        bias = step(scores.name, qkv, hidden, *tables, **scores.attributes(options, dtype))
        y = step(_AFTER.name, qkv, bias, **_AFTER.attributes(options, dtype))
        editor.release(result)
        self._writer.define(result, y, attention)
        return scores.name

    def _term(self, view: View, forms: FormReader, side: _Rearranged, projection: str, dims: tuple) -> _Term:
        editor, found, gather = self.editor, self._match(view, _PICKED, side.source), view.producer(side.source)
        rows, leading = self._by_distance.get(found["index"]), dims_of(editor, found["tokens"])[:-1]
        if rows is None or not editor.shapes.is_last_axis(attributes(gather).get("axis", 0), side.source):
            raise Declined("it picks products by something other than the distance between two tokens")
        if len(leading) != 2 or dims_of(editor, found["index"]) != (*leading, dims[2]):
            raise Declined("it doesn't pick a product for each pair of tokens in each head")
        own = forms.projection(Operand(found["tokens"], view.producer(gather.input[0]), AXES["batched"], dims))
        if own.name != projection:
            raise Declined("it multiplies its tables by something other than Q and K")
        term = _Term(self._table(view, found["columns"], dims[1]) * (side.scale * own.scale), rows)
        if term.reach > _FARTHEST or not -term.table.shape[1] <= rows.min() <= rows.max() < term.table.shape[1]:
            raise Declined(f"its distances aren't limited to the table's rows, or to {_FARTHEST:,}")
        return term

    def _table(self, view: View, columns: str, heads: int) -> np.ndarray:
        """Return [H,N,D], of which a value [B*H,D,N] has a transposed copy for each sequence."""
        copies = self._rearranged(view, columns)
        found = self._match(view, _TILED, copies.source)
        table = self.editor.fixed_value(found["table"], _LARGEST_TABLE)
        repeats = self.editor.shapes.integers.get(found["repeats"]) or ()
        if table is None or len(table) != heads or repeats[1:] != (1, 1):
            raise Declined("its tables aren't constants with a part for each head")
        return (table if copies.is_transposed else table.swapaxes(1, 2)).astype(np.float32) * copies.scale

    def _rearranged(self, view: View, name: str) -> _Rearranged:
        """Follow a stack of matrices back through factors, transposes, and reshapes that keep each matrix whole."""
        shapes, found = self.editor.shapes, _Rearranged(name)
        while maker := view.node(found.source, "Div", "Mul", "Transpose", *RESHAPES):
            source, number = maker.input[0], view.number(maker.input[-1])
            if is_op(maker, "Transpose") and attributes(maker).get("perm") == [0, 2, 1]:
                found = found._replace(source=source, is_transposed=not found.is_transposed)
            elif is_op(maker, "Mul", "Div") and number and shapes.same(source, found.source):
                found = found._replace(source=source, scale=found.scale * number ** (1 if is_op(maker, "Mul") else -1))
            elif is_op(maker, *RESHAPES) and shapes[source].dims[-2:] == shapes[found.source].dims[-2:]:
                found = found._replace(source=source)
            else:
                break
        return found

    def _match(self, view: View, pattern: Pattern, name: str) -> dict:
        if (found := view.match(pattern, name)) is None:
            raise Declined("its terms aren't picked from products with a table that all sequences share")
        return dict(found)

    @cached_property
    def _by_distance(self) -> dict[str, np.ndarray]:
        """Each value that depends only on a row's number less a column's, as a table by that difference."""
        tables: dict[str, np.ndarray] = {}
        every = np.arange(2 * MOST_TOKENS)
        for distance in find_distances(self.editor):
            values = distance.tabulate(distance.steps(with_repeats=True))
            tables |= {name: table[distance.sign * every] for name, table in values.items()}
        return tables
