"""This pass gives one kernel to the nine nodes with which RoBERTa and its kin number their tokens."""

from collections.abc import Iterator

from onnx import TensorProto

from mixq_onnx.graph.shapes.vectors import TYPES
from mixq_onnx.ops.lookup import Positions
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.ends.rule import EndRule, Place, Plan
from mixq_onnx.passes.patterns import Captures, Pattern, View, constant, node, value


def _as_integers(inner: Pattern) -> Pattern:
    """Match `inner` behind any casts to int32 or int64."""

    def fits(view: View, name: str, known: Captures) -> Iterator[Captures]:
        yield from inner.fits(view, name, known)
        if view.editor.element_type(name) in TYPES and (cast := view.node(name, "Cast", "CastLike", "Identity")):
            yield from fits(view, cast.input[0], known)

    return Pattern(fits)


_IS_REAL = _as_integers(node("Not", node("Equal", value("ids"), constant("padding"))))
_SO_FAR = _as_integers(node("CumSum", _IS_REAL, constant("axis"), exclusive=0, reverse=0))


class TakePositions(EndRule):
    kind = "positions"
    pattern = _as_integers(_as_integers(_SO_FAR | _SO_FAR + 0) * _IS_REAL) + constant("first")
    last_ops = ("Add",)

    def check(self, place: Place) -> Plan:
        (view, found), editor = place, self.editor
        if not {editor.element_type(found["ids"]), editor.element_type(place.result)} <= {*TYPES}:
            raise Declined("its ids or its positions are not int32 or int64")
        if found["axis"][0] not in (1, -1) or editor.shapes.rank(place.result) != 2:
            raise Declined("it doesn't count along the second of two axes")
        if not editor.shapes.same(found["ids"], place.result):
            raise Declined("the graph doesn't prove that it keeps its input's shape")
        options = {name: found[name][0] for name in ("padding", "first")}
        return Plan(Positions(), TensorProto.FLOAT, {"ids": found["ids"]}, options, [view.beside])
