"""This pass moves LayerNorm or RMSNorm, and the residual Add before it, into the next layer's quantizing pass."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.ops.fusion import Fusion
from mixq_onnx.ops.prologues import PLAIN, RMS_NORM
from mixq_onnx.passes.base import Declined, Match
from mixq_onnx.passes.fusion.layer_rule import LayerRule, Site, check_fusable, convert, is_residual
from mixq_onnx.passes.fusion.region import Region, region_from
from mixq_onnx.passes.norms import NORM, NORM_OPS, settings_of
from mixq_onnx.passes.rule import key_of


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
        self._unreached = {norm.output[0]: key_of(norm) for norm in self.editor.nodes(*NORM_OPS)}
        yield from super().__iter__()
        for key in self._unreached.values():
            yield Match(key, None, "it feeds no quantized layer directly", kind=self.kind)

    def has_room(self, layer: QuantizedNode) -> bool:
        return layer.op.fusion.prologue == PLAIN

    def check(self, site: Site) -> _Norm:
        layer, view, found = site
        if "op" in found:
            self._unreached.pop(view.origin(found["op"]), None)
        epsilon, gamma, beta = settings_of(view, found)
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
