"""This pass gives one kernel to a sum of lookups in embedding tables, of which one may be INT8 or have a factor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from onnx import NodeProto

from mixq_onnx.graph.model import FLOATS
from mixq_onnx.graph.shapes.sizes import Dim
from mixq_onnx.graph.walk import RESHAPES, is_op
from mixq_onnx.ops.builder import is_mixq
from mixq_onnx.ops.lookup import MOST_TABLES, Lookup
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.ends.rule import EndRule, Place, Plan, checked_width
from mixq_onnx.passes.patterns import Captures, Pattern, View, constant, node, value

_LONGEST_BUFFER = 1 << 20  # ids
_DEEPEST = 16  # nodes from a Gather to the sum


def _stored(role: str, rank: int) -> Pattern:
    return value(role).where(lambda view, name: name in view.editor.constants and view.editor.shapes.rank(name) == rank)


_ROWS = node("Gather", _stored("table", 2), value("ids"), axis=0)
_SCALES = node("Unsqueeze", node("Gather", _stored("scale", 1), value("ids")), ...).where(
    lambda view, name: view.editor.shapes[name].dims == (*view.editor.shapes[view.producer(name).input[0]].dims, 1)
)
_STEP = (
    value("rest") * _SCALES
    | value("rest") * constant("factor", per_column=True)
    | value("rest") + constant("term", per_column=True)
    | value("rest") + value("other")
    | node(("Cast", "CastLike", "Identity"), value("rest"), ...)
)


@dataclass(frozen=True)
class _Term:
    """A term is table[ids] * scale[ids] * gain."""

    table: str
    ids: str
    scale: str | None = None
    gain: np.ndarray = field(default_factory=lambda: np.ones(1))

    @property
    def is_plain(self) -> bool:
        return not self.scale and bool((self.gain == 1).all())


@dataclass(frozen=True)
class _Sum:
    terms: tuple[_Term, ...]
    shift: np.ndarray
    nodes: tuple[NodeProto, ...]


def _read_sum(view: View, name: str, depth: int = _DEEPEST) -> _Sum | None:
    """Return a value as a sum of lookups, if it is one and nothing else needs its parts."""
    if not depth or not (maker := view.node(name, "Gather", "Mul", "Add", "Cast", "CastLike", "Identity")):
        return None
    if rows := view.match(_ROWS, name):
        return _Sum((_Term(rows["table"], rows["ids"]),), np.zeros(1), (maker,))
    if view.editor.element_type(name) not in FLOATS or not (step := view.match(_STEP, name)):
        return None
    parts = []
    for part in (step[role] for role in ("rest", "other") if role in step):
        is_private = part in view.editor.flow.producer and view.editor.flow.only_reader(part)
        if not is_private or not (found := _read_sum(view, part, depth - 1)):
            return None
        parts.append(found)
    terms, shift = tuple(term for part in parts for term in part.terms), sum(part.shift for part in parts)
    if "scale" in step:
        if len(terms) > 1 or np.any(shift) or terms[0].scale or terms[0].ids != step["ids"]:
            return None
        terms = (replace(terms[0], scale=step["scale"]),)
    factor, nodes = step.get("factor", 1), (maker, *(each for part in parts for each in part.nodes))
    return _Sum(tuple(replace(x, gain=x.gain * factor) for x in terms), shift * factor + step.get("term", 0), nodes)


def _fits_sum(view: View, name: str, known: Captures) -> Iterator[Captures]:
    if found := _read_sum(replace(view, precision=None), name):
        yield {**known, "sum": found}


class TakeLookups(EndRule):
    kind = "lookup"
    pattern = Pattern(_fits_sum).where(lambda view, name: view.editor.element_type(name) in FLOATS)
    last_ops = ("Gather", "Mul", "Add")

    def check(self, place: Place) -> Plan:
        editor, shapes, found = self.editor, self.editor.shapes, place.captures["sum"]
        width, dtype = checked_width(place.view, place.result), editor.element_type(place.result)
        if len(found.nodes) == 1 and not any(is_mixq(each.op_type) for each in editor.flow.readers[place.result]):
            raise Declined("it is one launch as it is, and no MixQ node follows")
        terms, shift = self._without_constant_rows(found)
        rows = shapes[place.result].dims[:-1]
        first, *others = sorted(terms, key=lambda term: (term.is_plain, shapes[term.ids].dims != rows))
        if len(terms) > MOST_TABLES or not all(term.is_plain for term in others):
            raise Declined(f"a kernel adds up {MOST_TABLES} tables, of which one may be INT8 or have a factor")
        op = Lookup(int8=bool(first.scale), tables=len(terms))
        if len(rows) != 2 or shapes[first.ids].dims != rows or not all(self._fits(x.ids, rows) for x in others):
            raise Declined("the graph doesn't prove that its ids are [batch, tokens], or the same for each sequence")
        if first.scale and shapes[first.scale].dims != shapes[first.table].dims[:1]:
            raise Declined("its table doesn't have one scale for each row")
        names = {"scale": first.scale or ""}
        for (table, ids), term in zip(op.pairs, [first, *others], strict=True):
            if (shapes.width(term.table), editor.element_type(term.table)) != (width, op.input_types(dtype)[table]):
                raise Declined("a table has another width or type than the sum")
            names |= {table: term.table, ids: term.ids}
        arrays = {"gain": np.broadcast_to(first.gain, width), "shift": np.broadcast_to(shift, width)}
        return Plan(op, dtype, {**names, **arrays}, {"width": width}, found.nodes)

    def _fits(self, ids: str, rows: Sequence[Dim]) -> bool:
        """Return whether ids are [B|1,S]. A slice of a buffer that is too short fails in the source, and so here."""
        shapes, dims = self.editor.shapes, self.editor.shapes[ids].dims
        return (
            shapes.rank(ids) == 2 and dims[0] in (1, rows[0]) and rows[1] in (dims[1], shapes.sizes.uncapped(dims[1]))
        )

    def _without_constant_rows(self, found: _Sum) -> tuple[list[_Term], np.ndarray]:
        """Move each lookup that always takes the same row into the shift, as where a model has one type of token."""
        terms, shift = [found.terms[0]], found.shift
        for term in found.terms[1:]:
            row = None if term.scale else self._only_id(term.ids)
            if row is not None and row < len(table := self.editor.constants[term.table].read()):
                shift = shift + table[row].astype(np.float64) * term.gain
            else:
                terms.append(term)
        return terms, shift

    def _only_id(self, ids: str) -> int | None:
        """Return the number that all ids have, if they are taken from a constant that holds no other."""
        editor, moving = self.editor, (*RESHAPES, "Expand", "Slice", "Gather", "GatherElements", "Identity")
        while ids not in editor.constants and (maker := editor.flow.producer.get(ids)) and is_op(maker, *moving):
            ids = maker.input[0]
        buffer = editor.fixed_value(ids, _LONGEST_BUFFER)
        numbers = [] if buffer is None else np.unique(buffer).tolist()
        return int(numbers[0]) if len(numbers) == 1 and numbers[0] >= 0 else None
