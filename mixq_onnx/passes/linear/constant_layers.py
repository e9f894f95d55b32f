"""This pass computes the layers whose input is a constant, as DeBERTa's projections of its distances are."""

from collections.abc import Iterator
from functools import cached_property

from onnx import numpy_helper

from mixq_onnx.graph.constants import Constants
from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.rule import Rule

_NORM_OPS = ("LayerNormalization", "ReduceMean", "Pow")


class FoldConstantLayers(Rule[QuantizedNode, None]):
    kind = "constant layer"

    def find(self) -> Iterator[QuantizedNode]:
        return (layer for layer in self.editor.layers() if all(name in self._constants for name in layer.node.input))

    def keys(self, layer: QuantizedNode) -> list[str]:
        return [layer.key]

    def check(self, layer: QuantizedNode) -> None:
        tensors = (tensor for name in layer.node.input for tensor in self._constants[name].tensors)
        if any(self.editor.may_be_overridden(tensor.name) for tensor in tensors):
            raise Declined("a feed may change its input")

    def replace(self, layer: QuantizedNode, checked: None) -> str:
        op, node, b = layer.op, layer.node, self.editor.builder(layer.key)
        given = zip(op.inputs, node.input, strict=True)
        inputs = {role: self._constants[name].read() for role, name in given if role not in op.stored}
        for name, array in zip(node.output, op.evaluate(inputs, layer.read()).values(), strict=True):
            b("Constant", value=numpy_helper.from_array(array.astype(inputs["x"].dtype)), outputs=[name])
        self.editor.replace(node, b.nodes)
        return "Constant"

    @cached_property
    def _constants(self) -> Constants:
        return Constants(self.editor.model, also=_NORM_OPS)
