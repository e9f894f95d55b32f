"""This pass moves LayerNorm or RMSNorm, and the residual Add before it, into the next layer's quantizing pass."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
from onnx import NodeProto

from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.graph.walk import attributes
from mixq_onnx.ops.fusion import Fusion
from mixq_onnx.ops.prologues import LAYER_NORM, PLAIN, RMS_NORM
from mixq_onnx.passes.arithmetic import scaled
from mixq_onnx.passes.base import Declined, Match
from mixq_onnx.passes.fusion.layer_rule import LayerRule, Site, check_fusable, convert, is_residual
from mixq_onnx.passes.fusion.region import Region, region_from
from mixq_onnx.passes.patterns import ANYTHING, Pattern, View, constant, either, node, value
from mixq_onnx.passes.rule import key_of

_NORM_OPS = {"LayerNormalization": LAYER_NORM, "RMSNormalization": RMS_NORM, "SimplifiedLayerNormalization": RMS_NORM}
_DEFAULT_EPSILON = 1e-5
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
        *(node(op_type, _X, ...).named("op").labelled(prologue=prologue) for op_type, prologue in _NORM_OPS.items()),
        _normalized(_X - _mean(_X)).labelled(prologue=LAYER_NORM),
        _normalized(_X).labelled(prologue=RMS_NORM),
        _over_root(ANYTHING, _mean(ANYTHING)).labelled(
            flaw="it doesn't divide by the root mean square of the same value"
        ),
        _over_root(ANYTHING, node("ReduceMean", ...)).labelled(flaw=_OTHER_AXES),
    )
)
"""This is a norm of x, as one op or spelled out, or else a near miss with its flaw."""


class _Norm(NamedTuple):
    region: Region
    epsilon: float
    arrays: dict[str, np.ndarray]
    """Gamma and beta."""


class FuseNorms(LayerRule[_Norm]):
    kind = "norm"
    before = NORM
    through_casts = True

    def __iter__(self) -> Iterator[Match]:
        """Run the rule, and also report the norms that no layer leads to."""
        self._unreached = {norm.output[0]: key_of(norm) for norm in self.editor.nodes(*_NORM_OPS)}
        yield from super().__iter__()
        for key in self._unreached.values():
            yield Match(key, None, "it feeds no quantized layer directly", kind=self.kind)

    def has_room(self, layer: QuantizedNode) -> bool:
        return layer.op.fusion.prologue == PLAIN

    def check(self, site: Site) -> _Norm:
        layer, view, found = site
        if "flaw" in found:
            raise Declined(found["flaw"])
        if "op" in found:
            self._unreached.pop(view.origin(found["op"]), None)
            epsilon, gamma, beta = _settings(view, view.producer(found["op"]))
        else:
            epsilon, gamma, beta = float(found.get("epsilon", [0])[0]), np.ones(1), np.zeros(1)
        gamma, beta = found["scale"] * gamma, found["shift"] + found["scale"] * beta
        region = region_from(site, found["x"])
        with np.errstate(over="ignore"):
            gamma, beta = (np.broadcast_to(array, layer.k).astype(site.dtype) for array in (gamma, beta))
        if not np.isfinite([gamma, beta]).all():
            raise Declined(f"its scale or bias is not finite in {site.dtype}")
        if beta.any() and found["prologue"] == RMS_NORM:
            raise Declined("it is an RMSNorm with a bias, which no fused op has")
        check_fusable(layer, Fusion(found["prologue"]))
        return _Norm(region, epsilon, {"gamma": gamma, "beta": beta})

    def replace(self, site: Site, norm: _Norm) -> str:
        editor, layer, prologue = self.editor, site.layer, site.captures["prologue"]
        x, result = norm.region.x, layer.node.input[0]
        values = {"x": x, "sum": x, "transformed": result}
        emits: Literal["sum", "transformed"] | None = "transformed" if editor.is_needed(result, [layer.node]) else None
        add, sum_is_needed = editor.made_by(x, layer.node, "Add"), editor.is_needed(x, norm.region.nodes)
        if add and is_residual(editor, add) and not (emits and sum_is_needed):  # A node has one spare output.
            values["x"], values["addend"] = add.input
            emits = "sum" if sum_is_needed else emits
            editor.stand_in(x, values["x"])
        editor.stand_in(result, values["x"])
        editor.freeze(norm.region.inputs)
        values |= {role: editor.store(f"{layer.key}.{role}", norm.arrays[role]) for role in prologue.stored}
        return convert(editor, layer, Fusion(prologue, "addend" in values, emits), values, epsilon=norm.epsilon)


def _settings(view: View, norm: NodeProto) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the epsilon, gamma and beta of a norm that is one op."""
    options, given = attributes(norm), [view.array(name, per_column=True) for name in norm.input[1:] if name]
    arrays = [array for array in given if array is not None]
    if len(arrays) < len(given):
        raise Declined("its scale or bias is not a constant with one number for each column")
    if not view.editor.shapes.is_last_axis(options.get("axis", -1), norm.input[0]):
        raise Declined(_OTHER_AXES)
    gamma, beta = arrays if len(arrays) == 2 else (arrays[0], np.zeros(1))
    return options.get("epsilon", _DEFAULT_EPSILON), gamma, beta
