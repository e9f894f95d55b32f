"""This pass gives a kernel to each norm that no layer took in: LayerNorm, RMSNorm, and scaling to unit length."""

import numpy as np

from mixq_onnx.ops.norm import Norm, NormKind
from mixq_onnx.ops.prologues import LAYER_NORM
from mixq_onnx.passes.arithmetic import scaled
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.ends.rule import EndRule, Place, Plan, checked_width, narrowest_form
from mixq_onnx.passes.fusion.region import nodes_between
from mixq_onnx.passes.norms import NORM, NORM_OPS, settings_of
from mixq_onnx.passes.patterns import Pattern, at_least, node, value

_X = value("x")


def _over_last_axis(op_type: str, of: Pattern) -> Pattern:
    return node(op_type, of, ...).where(lambda view, name: view.editor.shapes.reduces_last_axis(view.producer(name)))


_SQUARES = _over_last_axis("ReduceSum", _X * _X | _X**2 | node("Abs", _X) ** 2)
_LENGTH = at_least(_over_last_axis("ReduceL2", _X) | node("Sqrt", _SQUARES) | _SQUARES**0.5, "epsilon")
_UNIT = scaled(_X / (_LENGTH | node("Expand", _LENGTH, ...))).labelled(prologue=None)


class TakeNorms(EndRule):
    kind = "norm"
    pattern = NORM
    last_ops = ("Add", "Mul", "Div", *NORM_OPS)

    def check(self, place: Place) -> Plan:
        (view, found), editor = place, self.editor
        epsilon, gamma, beta = settings_of(view, found)
        kind: NormKind = "layer" if found["prologue"] == LAYER_NORM else "rms" if found["prologue"] else "unit"
        x, results = narrowest_form(view, found["x"]), view.forms(place.result)
        width = checked_width(view, x)
        if not editor.shapes.same(x, place.result):
            raise Declined("the graph doesn't prove that it keeps its input's shape")
        if x in editor.constants:
            raise Declined("its input is a constant, so the runtime computes it once")
        if kind == "layer" and editor.made_by(x, view.beside, "Add"):
            raise Declined("the runtime has one kernel for it and the Add before it")
        nodes = nodes_between(editor, view.forms(found["x"]), results)
        arrays = {"gamma": np.broadcast_to(gamma, width), "beta": np.broadcast_to(beta, width)}
        return Plan(Norm(kind), editor.element_type(x), {"x": x, **arrays}, {"width": width, "epsilon": epsilon}, nodes)


class TakeUnitNorms(TakeNorms):
    """These follow the pooling, and are taken first, since they decide in which types its result is needed."""

    pattern = _UNIT
