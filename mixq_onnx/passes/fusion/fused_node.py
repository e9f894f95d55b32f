"""The fusion passes share these steps: trying each layer, and turning its node into one of the fused ops."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from onnx import NodeProto, helper

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.quantized import QuantizedNode, change_op
from mixq_onnx.graph.walk import is_op
from mixq_onnx.ops.fusion import UNFUSED, Fusion, fusions
from mixq_onnx.passes.base import Declined, Match


def each_layer(editor: Editor, kind: str, rewrite: Callable[[Editor, QuantizedNode], bool]) -> Iterator[Match]:
    """Try a rewrite on each layer. It returns whether it found its pattern there, or raises `Declined`."""
    for layer in editor.layers():
        try:
            if rewrite(editor, layer):
                yield Match(layer.key, layer.node.op_type, kind=kind)
        except Declined as reason:
            yield Match(layer.key, None, str(reason), kind=kind)


def check_fusable(layer: QuantizedNode, fusion: Fusion) -> None:
    """Decline unless an op does this fusion, together with all that the layer does already."""
    if layer.op.dynamic:
        raise Declined("the layer finds outliers at run time, which no fused op does")
    if fusion not in fusions() or layer.op.fusion not in (UNFUSED, replace(fusion, residual=False)):
        raise Declined("no fused op does it together with what the layer has already taken in")


def is_residual(editor: Editor, add: NodeProto) -> bool:
    """Return whether a node adds two activations of one shape."""
    return is_op(add, "Add") and editor.shapes.same(*add.input) and not any(x in editor.constants for x in add.input)


def convert(editor: Editor, layer: QuantizedNode, fusion: Fusion, values: Mapping[str, str], **options: float) -> None:
    """Make the layer the fused op. `values` names its new or changed inputs and outputs."""
    node, op = layer.node, replace(layer.op, fusion=fusion)
    names = {**dict(zip(layer.op.inputs, node.input, strict=True)), "y": node.output[0], **values}
    change_op(node, op)
    node.attribute.extend(helper.make_attribute(name, value) for name, value in options.items())
    editor.connect(node, [names[role] for role in op.inputs], [names[role] for role in op.outputs])
