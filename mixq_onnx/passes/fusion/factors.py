"""This pass moves a constant factor between a layer and an Add or a gate, such as LayerScale, into the layer."""

import numpy as np

from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.fusion.layer_rule import OUTPUT, LayerRule, Site
from mixq_onnx.passes.fusion.residuals import RESIDUAL
from mixq_onnx.passes.fusion.vectors import by_sequence
from mixq_onnx.passes.linear.factors import fold_factor, has_factor
from mixq_onnx.passes.patterns import Pattern, constant

_STEPS = ("first", "second")


def _step(inner: Pattern, step: str) -> Pattern:
    number = constant(step, per_column=True).named(f"{step} name")
    return inner * number | (inner / number).labelled(**{f"{step} divides": True})


_ONCE = _step(OUTPUT, "first")
_SCALED = (_ONCE | _step(_ONCE, "second")).named("y")


class FoldFactors(LayerRule[np.ndarray]):
    kind = "factor"
    after = _SCALED + RESIDUAL | _SCALED * by_sequence("gate")

    def has_room(self, layer: QuantizedNode) -> bool:
        return not layer.op.fusion.residual and not has_factor(layer)

    def check(self, site: Site) -> np.ndarray:
        found, factor = site.captures, np.ones(1)
        if not self.editor.shapes.same(found["output"], found["y"]):
            raise Declined("the graph doesn't prove that it keeps the shape of the layer's output")
        with np.errstate(all="ignore"):
            for step in filter(found.__contains__, _STEPS):
                factor = factor / found[step] if f"{step} divides" in found else factor * found[step]
            if not np.isfinite(factor.astype(site.dtype)).all():
                raise Declined(f"it is not finite in {site.dtype}")
        return factor

    def replace(self, site: Site, factor: np.ndarray) -> str:
        found = site.captures
        self.editor.freeze(found[f"{step} name"] for step in _STEPS if step in found)
        fold_factor(self.editor, site.layer, factor, found["y"])
        return site.layer.op.name
