"""These passes move adaLN, with which diffusion transformers take in the timestep, into the layers around it.

    y = layer(layer_norm(x) * (1 + scale) + shift)        and later        y = gate * layer(x) + residual

Each sequence has its own scale, shift and gate. Several layers may read one such norm, and each then applies it itself,
which costs less than writing its result down.
"""

from dataclasses import replace
from typing import NamedTuple

from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.ops.fusion import Fusion
from mixq_onnx.ops.prologues import ADA_LAYER_NORM, LAYER_NORM, PLAIN
from mixq_onnx.ops.vectors import GATE, MODULATION
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.fusion.layer_rule import OUTPUT, LayerRule, Site, check_fusable, convert
from mixq_onnx.passes.fusion.region import region_from
from mixq_onnx.passes.fusion.residuals import RESIDUAL
from mixq_onnx.passes.fusion.vectors import Place, by_sequence, earlier_forms, place_of
from mixq_onnx.passes.norms import NORM, settings_of
from mixq_onnx.passes.patterns import value

_ONE_MORE = value("less one") + 1
_KEEPS_SHAPE = "the graph doesn't prove that it has a row for each sequence, and keeps the shape of the tokens"


class _AdaptiveNorm(NamedTuple):
    x: str
    epsilon: float
    place: Place
    inputs: list[str]
    """All that its nodes read."""


class FuseAdaptiveNorms(LayerRule[_AdaptiveNorm]):
    kind = "norm"
    before = NORM.named("normed") * by_sequence("factor") + by_sequence("term")
    through_casts = True

    def has_room(self, layer: QuantizedNode) -> bool:
        return layer.op.fusion.prologue == PLAIN

    def check(self, site: Site) -> _AdaptiveNorm:
        layer, view, found = site
        epsilon, gamma, beta = settings_of(view, found)
        if found["prologue"] != LAYER_NORM or (gamma != 1).any() or beta.any():
            raise Declined("a fused op has adaLN only on a LayerNorm with no scale or bias of its own")
        region, shapes = region_from(site, found["x"], result=found["normed"]), self.editor.shapes
        if shapes.rank(region.x) != 3 or not shapes.same_rows(region.x, layer.node.input[0]):
            raise Declined(_KEEPS_SHAPE)
        *_, (factor, start) = earlier_forms(view, found["factor"]).items()
        if not (scale := view.match(_ONE_MORE, factor)) or not shapes.same(scale["less one"], factor):
            raise Declined("its factor is not 1 + scale")
        scales = {name: first + start for name, first in earlier_forms(view, scale["less one"]).items()}
        place = place_of(site, MODULATION, [scales, earlier_forms(view, found["term"])], layer.k)
        check_fusable(layer, Fusion(ADA_LAYER_NORM))
        return _AdaptiveNorm(region.x, epsilon, place, [*region.inputs, *view.producer(factor).input])

    def replace(self, site: Site, norm: _AdaptiveNorm) -> str:
        self.editor.stand_in(site.layer.node.input[0], norm.x)
        self.editor.freeze(norm.inputs)
        values = {"x": norm.x, MODULATION.name: norm.place.as_input(site)}
        return convert(
            self.editor, site.layer, Fusion(ADA_LAYER_NORM), values, epsilon=norm.epsilon, **norm.place.options
        )


class FuseGates(LayerRule[tuple[Fusion, Place]]):
    kind = "gate"
    after = (OUTPUT * by_sequence("gate") + RESIDUAL).named("y")

    def has_room(self, layer: QuantizedNode) -> bool:
        return not layer.op.fusion.residual

    def check(self, site: Site) -> tuple[Fusion, Place]:
        (layer, view, found), shapes = site, self.editor.shapes
        if shapes.rank(found["y"]) != 3 or not all(shapes.same(found["y"], found[x]) for x in ("output", "residual")):
            raise Declined(_KEEPS_SHAPE)
        place = place_of(site, GATE, [earlier_forms(view, found["gate"])], layer.n)
        check_fusable(layer, fusion := replace(layer.op.fusion, residual=True, gate=True))
        return fusion, place

    def replace(self, site: Site, checked: tuple[Fusion, Place]) -> str:
        fusion, place = checked
        values = {**site.captures, GATE.name: place.as_input(site)}
        return convert(self.editor, site.layer, fusion, values, **place.options)
