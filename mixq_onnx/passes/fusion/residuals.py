"""This pass moves a residual Add that no norm took into the epilogue of the layer before it."""

from dataclasses import replace

from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.ops.fusion import Fusion
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.fusion.layer_rule import OUTPUT, LayerRule, Site, check_fusable, convert, is_residual
from mixq_onnx.passes.patterns import value

RESIDUAL = value("residual").where(lambda view, name: name not in view.editor.constants)


class FuseResiduals(LayerRule[Fusion]):
    kind = "Add"
    after = (OUTPUT + RESIDUAL).named("y")

    def has_room(self, layer: QuantizedNode) -> bool:
        return not layer.op.fusion.residual

    def check(self, site: Site) -> Fusion:
        if not is_residual(self.editor, site.view.producer(site.captures["y"])):
            cure = "if they do, give equal dynamic dimensions the same name in the export"
            raise Declined("the graph doesn't prove that its operands have one shape", cure)
        check_fusable(site.layer, fusion := replace(site.layer.op.fusion, residual=True))
        return fusion

    def replace(self, site: Site, fusion: Fusion) -> str:
        return convert(self.editor, site.layer, fusion, site.captures)
