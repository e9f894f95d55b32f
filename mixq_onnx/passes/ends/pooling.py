"""This pass gives a kernel to pooling, which makes [B,K] of x [B,S,K]: a mean of the tokens, or one of them."""

from collections.abc import Iterator, Sequence

import numpy as np
from onnx import TensorProto

from mixq_onnx.graph.model import FLOATS
from mixq_onnx.graph.shapes.sizes import Dim
from mixq_onnx.graph.shapes.vectors import TYPES
from mixq_onnx.graph.walk import is_op
from mixq_onnx.ops.pool import Pool
from mixq_onnx.passes.attention.indexing import counted_axes
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.ends.rule import EndRule, Place, Plan, checked_width, narrowest_form
from mixq_onnx.passes.patterns import ANYTHING, Captures, Pattern, View, at_least, constant, either, node, value

_LOWEST = float(np.finfo(np.float32).min)


def _rows(view: View, known: Captures) -> Sequence[Dim]:
    return view.editor.shapes[known["x"]].dims[:2]


def _spread(inner: Pattern, axes: int, rank: int | None = None, to_bool: bool = False) -> Pattern:
    """Match `inner` behind casts, and behind nodes that only add or widen later axes.

    On the way every value starts with that many of x's axes. `rank` is that of the last one.
    """
    types = (*FLOATS, *TYPES, *([TensorProto.BOOL] if to_bool else []))

    def fits(view: View, name: str, known: Captures) -> Iterator[Captures]:
        editor, shapes, forms = view.editor, view.editor.shapes, list[str]()
        if rank and shapes.rank(name) != rank:
            return
        while shapes.rank(name) and shapes[name].dims[:axes] == _rows(view, known)[:axes]:
            forms.append(name)
            step = editor.made_by(name, view.beside, "Cast", "CastLike", "Identity", "Unsqueeze", "Expand")
            if not step or editor.element_type(name) not in (*types, editor.element_type(step.input[0])):
                break
            if is_op(step, "Expand") and shapes.rank(step.input[0]) != shapes.rank(name):
                break
            name = step.input[0]
        for form in reversed(forms):
            yield from inner.fits(view, form, known)

    return Pattern(fits)


def _over_tokens(op_type: str, of: Pattern) -> Pattern:
    def is_axis_1(view: View, name: str) -> bool:
        shapes, reduction = view.editor.shapes, view.producer(name)
        axes, rank = shapes.reduced_axes(reduction), shapes.rank(reduction.input[0])
        return bool(rank and len(axes) == 1 and axes[0] % rank == 1)

    return node(op_type, of, ...).where(is_axis_1)


def _is_mask(view: View, name: str) -> bool:
    return view.editor.shapes.rank(name) == 2 and view.editor.element_type(name) in (*TYPES, TensorProto.BOOL)


def _count(rank: int) -> Pattern:
    """Match each sequence's sum of the mask, which may have a lower bound."""
    total = _spread(_over_tokens("ReduceSum", _spread(_MASK, 2)), 1)
    return _spread(at_least(total, "least"), 1, rank)


def _largest(last: int) -> Pattern:
    return _spread(node("ArgMax", _spread(_MASK, 2), axis=1, select_last_index=last), 1, 2)


_X = value("x").where(lambda view, name: view.editor.shapes.rank(name) == 3)
_MASK = value("mask").where(_is_mask)
_WEIGHTS, _IS_REAL = _spread(_MASK, 2, 3), _spread(_MASK, 2, 3, to_bool=True)
_IS_PADDING = _spread(node("Not", _spread(_MASK, 2, to_bool=True)), 2, 3, to_bool=True)
_MASKED = either(  # x is captured first, since the mask's patterns need its shape.
    node("Where", ANYTHING, 0, _X) & node("Where", _IS_PADDING, ...),
    node("Where", ANYTHING, _X, 0) & node("Where", _IS_REAL, ...),
)
_LAST_COUNTED = _spread(_spread(_over_tokens("ReduceSum", _spread(_MASK, 2, 2)), 1) - 1, 1, 2)
_EACH_SEQUENCE = _spread(ANYTHING, 1, 2).where(lambda view, name: counted_axes(view.editor, name) == {-2: 1})
_POOLING = {
    "mean": _over_tokens("ReduceMean", _X),
    "weighted_mean": _over_tokens("ReduceSum", _X * _WEIGHTS) / _count(2)
    | _over_tokens("ReduceSum", _X * (_WEIGHTS / _count(3))),
    "masked_mean": _over_tokens("ReduceSum", _MASKED) / _count(2),
    "token": node("Gather", _X, constant("place"), axis=1),
    "first": node("GatherND", _X, _largest(0), batch_dims=1),
    "last": node("GatherND", _X, _largest(1), batch_dims=1),
    "counted": node("GatherND", _X, node("Concat", _EACH_SEQUENCE, _LAST_COUNTED), batch_dims=0),
}


class TakePooling(EndRule):
    kind = "pooling"
    pattern = either(*(pattern.labelled(kind=kind) for kind, pattern in _POOLING.items()))
    last_ops = ("ReduceMean", "ReduceSum", "Div", "Gather", "GatherND")

    def check(self, place: Place) -> Plan:
        (view, found), editor = place, self.editor
        x = narrowest_form(view, found["x"])
        width = checked_width(view, x)
        if editor.shapes[place.result].dims != (_rows(view, found)[0], width):
            raise Declined("the graph doesn't prove that it gives one row for each sequence")
        options = {"width": width, "least": found.get("least", [_LOWEST])[0], "place": found.get("place", [0])[0]}
        nodes = [editor.flow.producer[name] for name in view.forms(place.result)]
        inputs = {"x": x, "mask": found.get("mask", "")}
        return Plan(Pool(found["kind"]), editor.element_type(x), inputs, options, nodes)
