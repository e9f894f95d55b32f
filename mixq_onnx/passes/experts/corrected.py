"""This module reads a router that adds a correction to its scores before it chooses, as DeepSeek-V3's and GLM's do.

ops/route.py has the formula. Such a router may first keep only the best groups of experts.
"""

from typing import NamedTuple

import numpy as np
from onnx import NodeProto, numpy_helper

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.walk import attributes, is_op
from mixq_onnx.ops.route import MOST_GROUPS, Route
from mixq_onnx.passes.experts.curves import fixed_dims
from mixq_onnx.passes.patterns import ANYTHING, Captures, Pattern, View, at_least, constant, node, value


class Corrected(NamedTuple):
    op: Route
    logits: str
    correction: np.ndarray
    options: dict[str, float]


def _along_rows(op_types: str | tuple[str, ...], rank: int, *inputs: Pattern, output: int = 0) -> Pattern:
    """Match a node that works along the last axis of a value of this rank. A TopK must take the largest."""

    def holds(view: View, name: str) -> bool:
        options = attributes(found := view.producer(name))
        axis = options.get("axis", 0 if found.op_type.endswith("Elements") else -1)
        is_usual = options.get("largest", 1) and options.get("reduction", b"none") == b"none"
        return bool(is_usual) and view.editor.shapes.rank(name) == rank and axis % rank == rank - 1

    return node(op_types, *inputs, ..., output=output).where(holds)


def _sum_of_rows(inner: Pattern, *, keepdims: int) -> Pattern:
    def holds(view: View, name: str) -> bool:
        axes = view.editor.shapes.reduced_axes(total := view.producer(name))
        return len(axes) == 1 and view.editor.shapes.is_last_axis(axes[0], total.input[0])

    return node("ReduceSum", inner, ..., keepdims=keepdims).where(holds)


def _filled_with(number: float) -> Pattern:
    def holds(view: View, name: str) -> bool:
        if is_op(found := view.producer(name), "Expand"):
            return view.number(found.input[0]) == number
        given = attributes(found).get("value")
        return bool((0 if given is None else numpy_helper.to_array(given).item()) == number)

    return node(("Expand", "ConstantOfShape"), ...).where(holds)


_SCORES = _along_rows(("Softmax", "Sigmoid"), 2, value("logits")).named("scores")
_CORRECTED = (_SCORES + constant("correction", per_column=True)).named("corrected")
_TWO_BEST = _along_rows("TopK", 3, node("Reshape", _CORRECTED, ANYTHING).named("grouped")).named("two best")
_BEST_GROUPS = _along_rows("TopK", 2, _sum_of_rows(_TWO_BEST, keepdims=0).named("by group"), output=1).named("best")
_MARKS = _along_rows("ScatterElements", 2, _filled_with(0).named("zeros"), _BEST_GROUPS, _filled_with(1))
_SPREAD = node("Expand", node(("Unsqueeze", "Reshape"), _MARKS, ...).named("column"), ANYTHING).named("spread")
_IS_KEPT = node("Cast", node("Reshape", _SPREAD, ANYTHING).named("mask"))
_MASKED = node("Where", node("Not", _IS_KEPT), -np.inf, _CORRECTED) | node("Where", _IS_KEPT, _CORRECTED, -np.inf)
_IDS = _along_rows("TopK", 2, _CORRECTED | _MASKED, output=1).named("ids")
_CHOSEN = _along_rows("GatherElements", 2, _SCORES, _IDS)
_TOTAL = _sum_of_rows(_CHOSEN, keepdims=1)
_SHARES = _CHOSEN | (_CHOSEN / (at_least(_TOTAL, "least_sum") | _TOTAL + constant("epsilon"))).labelled(normalized=True)


def read_corrected(editor: Editor, mixture: NodeProto, ids: str, shares: str) -> Corrected | None:
    """Return the router that gives these values, or None if it is not of this kind."""
    if not (experts := _count_experts(editor, mixture, ids)):
        return None
    view = View(editor, mixture, editor.element_type(mixture.input[0]), experts)
    found = view.match(_SHARES, shares, {"ids": ids})
    if not found or not (groups := _read_groups(editor, found, experts)):
        return None
    correction = view.producer(found["corrected"]).input
    if any(editor.may_be_overridden(name) for name in correction if name in editor.constants):
        return None
    scoring = view.producer(found["scores"])
    op = Route("Softmax" if is_op(scoring, "Softmax") else "Sigmoid", "normalized" in found, corrected=True)
    options = groups | {name: float(found.get(name, [0])[0]) for name in ("epsilon", "least_sum")}
    numbers = np.broadcast_to(found["correction"], experts).astype(np.float32)
    return Corrected(op, found["logits"], numbers, options)


def _count_experts(editor: Editor, mixture: NodeProto, ids: str) -> int | None:
    top = editor.made_by(ids, mixture, "TopK")
    return top and editor.shapes.width(top.input[0])


def _read_groups(editor: Editor, found: Captures, experts: int) -> dict[str, float] | None:
    """Return the attributes for the groups, or None if the shapes don't prove that they are runs of experts."""
    if "grouped" not in found:
        return {"groups": 1, "top_groups": 1} if experts > 1 else None
    groups, top_groups = (editor.shapes.width(found[role]) for role in ("by group", "best"))
    if not groups or not top_groups or groups > MOST_GROUPS or experts % groups:
        return None
    size = experts // groups
    wanted: dict[str, tuple[int, ...]] = {"zeros": (groups,), "mask": (experts,)}
    wanted |= {"grouped": (groups, size), "two best": (groups, 2), "column": (groups, 1), "spread": (groups, size)}
    fits = all(fixed_dims(editor, found[role])[1:] == dims for role, dims in wanted.items())
    return {"groups": groups, "top_groups": top_groups} if fits else None
