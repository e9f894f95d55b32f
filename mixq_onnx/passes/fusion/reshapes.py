"""This pass drops the Reshapes around a layer that was a Gemm, since a MixQ node takes any leading dimensions."""

from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.fusion.layer_rule import OUTPUT, LayerRule, Site
from mixq_onnx.passes.patterns import node, value


class DropReshapes(LayerRule[None]):
    kind = "Reshape pair"
    before = node(("Reshape", "Flatten"), value("x"), ...)
    after = node("Reshape", OUTPUT, ...).named("y")

    def has_room(self, layer: QuantizedNode) -> bool:
        return layer.op.is_plain

    def check(self, site: Site) -> None:
        shapes, x, y = self.editor.shapes, site.captures["x"], site.captures["y"]
        if not shapes.same_rows(x, y) or (shapes.width(x), shapes.width(y)) != (site.layer.k, site.layer.n):
            raise Declined("the graph doesn't prove that they only regroup the layer's rows")

    def replace(self, site: Site, checked: None) -> str:
        self.editor.connect(site.layer.node, [site.captures["x"], *site.layer.node.input[1:]], [site.captures["y"]])
        return site.layer.op.name
