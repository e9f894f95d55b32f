"""This module recognizes LayerNorm and RMSNorm, as one op or spelled out."""

import numpy as np
from onnx import NodeProto

from mixq_onnx.graph.walk import attributes
from mixq_onnx.ops.prologues import LAYER_NORM, RMS_NORM
from mixq_onnx.passes.arithmetic import scaled
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.patterns import ANYTHING, Captures, Pattern, View, constant, either, node, value

NORM_OPS = {"LayerNormalization": LAYER_NORM, "RMSNormalization": RMS_NORM, "SimplifiedLayerNormalization": RMS_NORM}
DEFAULT_EPSILON = 1e-5
_OTHER_AXES = "the graph doesn't prove that it runs over the last axis alone"


def _mean(of: Pattern) -> Pattern:
    """Match the mean over the last axis."""
    return node("ReduceMean", of, ...).where(
        lambda view, name: view.editor.shapes.reduces_last_axis(view.producer(name))
    )


def _over_root(top: Pattern, mean: Pattern) -> Pattern:
    """Match top / sqrt(mean + epsilon)."""
    variance = mean + constant("epsilon") | mean
    root = node("Sqrt", variance) | variance**0.5
    return top / root | top * (node("Reciprocal", root) | node("Div", 1, root) | variance**-0.5)


def _normalized(x: Pattern) -> Pattern:
    return _over_root(x, _mean(x.named("squared") * value("squared") | x**2))


_X = value("x")
NORM = scaled(
    either(
        *(node(op_type, _X, ...).named("op").labelled(prologue=prologue) for op_type, prologue in NORM_OPS.items()),
        _normalized(_X - _mean(_X)).labelled(prologue=LAYER_NORM),
        _normalized(_X).labelled(prologue=RMS_NORM),
        _over_root(ANYTHING, _mean(ANYTHING)).labelled(
            flaw="it doesn't divide by the root mean square of the same value"
        ),
        _over_root(ANYTHING, node("ReduceMean", ...)).labelled(flaw=_OTHER_AXES),
    )
)
"""This is a norm of x, as one op or spelled out, or else a near miss with its flaw."""


def settings_of(view: View, found: Captures) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the epsilon, gamma and beta of what `NORM` captured, or decline it."""
    if "flaw" in found:
        raise Declined(found["flaw"])
    if "op" in found:
        epsilon, gamma, beta = _settings(view, view.producer(found["op"]))
    else:
        epsilon, gamma, beta = float(found.get("epsilon", [0])[0]), np.ones(1), np.zeros(1)
    return epsilon, found["scale"] * gamma, found["shift"] + found["scale"] * beta


def _settings(view: View, norm: NodeProto) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the epsilon, gamma and beta of a norm that is one op."""
    options, given = attributes(norm), [view.array(name, per_column=True) for name in norm.input[1:] if name]
    arrays = [array for array in given if array is not None]
    if len(arrays) < len(given):
        raise Declined("its scale or bias is not a constant with one number for each column")
    if not view.editor.shapes.is_last_axis(options.get("axis", -1), norm.input[0]):
        raise Declined(_OTHER_AXES)
    gamma, beta = arrays if len(arrays) == 2 else (arrays[0], np.zeros(1))
    return options.get("epsilon", DEFAULT_EPSILON), gamma, beta
