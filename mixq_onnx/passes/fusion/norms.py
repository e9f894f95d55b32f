"""These passes move LayerNorm or RMSNorm, and the residual Add before it, into the next layer's quantizing pass.

So goes an RMSNorm that a sublayer's result gets before that Add, as in Gemma 2 and OLMo 2.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np
from onnx import NodeProto

from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.ops.fusion import Fusion
from mixq_onnx.ops.prologues import PLAIN, RMS_NORM
from mixq_onnx.passes.base import Declined, Match
from mixq_onnx.passes.fusion.layer_rule import LayerRule, Site, check_fusable, convert, is_residual
from mixq_onnx.passes.fusion.region import Region, region_from
from mixq_onnx.passes.norms import NORM, NORM_OPS, settings_of
from mixq_onnx.passes.patterns import value
from mixq_onnx.passes.rule import key_of

_WITHOUT_NORM = Fusion(PLAIN, True, "sum", normed_addend=True)


class _Norm(NamedTuple):
    region: Region
    epsilon: float
    arrays: dict[str, np.ndarray]
    """Gamma and beta."""


class _NormedAddend(NamedTuple):
    """This is a sublayer's result, which gets a norm before it joins the residual stream."""

    site: Site
    norm: _Norm
    stream: str
    result: str

    @property
    def options(self) -> dict[str, float]:
        return {"addend_epsilon": self.norm.epsilon}

    def take(self) -> dict[str, str]:
        """Free the norm's nodes, and return the fused op's inputs."""
        editor, region = self.site.view.editor, self.norm.region
        editor.stand_in(self.result, region.x)
        editor.freeze(region.inputs)
        gamma = editor.store(f"{self.site.layer.key}.addend_gamma", self.norm.arrays["gamma"])
        return {"x": self.stream, "addend": region.x, "addend_gamma": gamma}


class FuseNorms(LayerRule[_Norm]):
    kind = "norm"
    before = NORM
    through_casts = True

    def __iter__(self) -> Iterator[Match]:
        """Run the rule, and also report the norms that no layer leads to."""
        self._unreached = {norm.output[0]: key_of(norm) for norm in self.editor.nodes(*NORM_OPS)}
        yield from super().__iter__()
        for key in self._unreached.values():
            yield Match(key, None, "it feeds no quantized layer directly", kind=self.kind)

    def has_room(self, layer: QuantizedNode) -> bool:
        return layer.op.fusion.prologue == PLAIN

    def check(self, site: Site) -> _Norm:
        layer, _, found = site
        self._reach(site)
        norm = _checked(site, layer.node.input[0])
        check_fusable(layer, Fusion(found["prologue"]))
        return norm

    def replace(self, site: Site, norm: _Norm) -> str:
        editor, layer, prologue = self.editor, site.layer, site.captures["prologue"]
        x, result = norm.region.x, layer.node.input[0]
        values = {"x": x, "sum": x, "transformed": result}
        emits: Literal["sum", "transformed"] | None = "transformed" if editor.is_needed(result, [layer.node]) else None
        add, sum_is_needed = editor.made_by(x, layer.node, "Add"), editor.is_needed(x, norm.region.nodes)
        fusion, options = Fusion(prologue, False, emits), {"epsilon": norm.epsilon}
        if add and prologue == RMS_NORM and not emits and (addend := _normed_addend(site, add)):
            self._reach(addend.site)
            fusion = Fusion(prologue, True, "sum", normed_addend=True)
            values, options = values | addend.take(), options | addend.options
        elif add and is_residual(editor, add) and not (emits and sum_is_needed):  # A node has one spare output.
            values["x"], values["addend"] = add.input
            fusion = Fusion(prologue, True, "sum" if sum_is_needed else emits)
            editor.stand_in(x, values["x"])
        editor.stand_in(result, values["x"])
        editor.freeze(norm.region.inputs)
        values |= {role: editor.store(f"{layer.key}.{role}", norm.arrays[role]) for role in prologue.stored}
        return convert(editor, layer, fusion, values, **options)

    def _reach(self, site: Site) -> None:
        if "op" in site.captures:
            self._unreached.pop(site.view.origin(site.captures["op"]), None)


class FuseAddendNorms(LayerRule[_NormedAddend]):
    """This takes a norm after a sublayer where the next sublayer has none before it."""

    kind = "norm"
    before = value("first") + value("second")
    through_casts = True

    def has_room(self, layer: QuantizedNode) -> bool:
        return layer.op.is_plain

    def find(self) -> Iterator[Site]:
        return filter(self._addend, super().find())

    def _addend(self, site: Site) -> _NormedAddend | None:
        add = self.editor.made_by(site.layer.node.input[0], site.layer.node, "Add")
        return _normed_addend(site, add) if add else None

    def check(self, site: Site) -> _NormedAddend:
        check_fusable(site.layer, _WITHOUT_NORM)
        addend = self._addend(site)
        assert addend
        return addend

    def replace(self, site: Site, addend: _NormedAddend) -> str:
        values = {"sum": site.layer.node.input[0], **addend.take()}
        return convert(self.editor, site.layer, _WITHOUT_NORM, values, **addend.options)


def _checked(site: Site, result: str) -> _Norm:
    """Return the norm that a site has captured, or decline it."""
    layer, view, found = site
    epsilon, gamma, beta = settings_of(view, found)
    region = region_from(site, found["x"], result=result)
    with np.errstate(over="ignore"):
        gamma, beta = (np.broadcast_to(array, layer.k).astype(site.dtype) for array in (gamma, beta))
    if not np.isfinite([gamma, beta]).all():
        raise Declined(f"its scale or bias is not finite in {site.dtype}")
    if beta.any() and found["prologue"] == RMS_NORM:
        raise Declined("it is an RMSNorm with a bias, which no fused op has")
    return _Norm(region, epsilon, {"gamma": gamma, "beta": beta})


def _normed_addend(site: Site, add: NodeProto) -> _NormedAddend | None:
    """Return the operand of a residual Add that is an RMSNorm which the layer can take in, if there is one."""
    editor = site.view.editor
    for stream, result in (add.input, add.input[::-1]) if is_residual(editor, add) else ():
        found = site.view.match(NORM, result)
        if found and found.get("prologue") == RMS_NORM and stream != result and not editor.is_needed(result, [add]):
            with suppress(Declined):
                own = site._replace(captures=found)
                return _NormedAddend(own, _checked(own, result), stream, result)
    return None
