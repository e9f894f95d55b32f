"""This module turns a plain MixQ node into one of the fused ops."""

from collections.abc import Mapping

from onnx import NodeProto, helper

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.graph.walk import is_op
from mixq_onnx.ops import DYNAMIC, FUSED, rotated_if
from mixq_onnx.ops.fused import Fusion


def fusable_layers(editor: Editor) -> list[QuantizedNode]:
    return [layer for layer in editor.layers() if layer.op not in DYNAMIC.values()]


def is_residual(editor: Editor, add: NodeProto) -> bool:
    """Return whether a node adds two activations of one shape."""
    return is_op(add, "Add") and editor.shapes.same(*add.input) and not any(x in editor.constants for x in add.input)


def convert(editor: Editor, layer: QuantizedNode, fusion: Fusion, values: Mapping[str, str], **options: float) -> None:
    """Make the layer the fused op. `values` names its new or changed inputs and outputs."""
    node, op = layer.node, rotated_if(layer.op.rotated, FUSED[layer.scheme, fusion])
    names = {**dict(zip(layer.op.inputs, node.input, strict=True)), "y": node.output[0], **values}
    node.op_type = op.name
    node.attribute.extend(helper.make_attribute(name, value) for name, value in options.items())
    editor.connect(node, [names[role] for role in op.inputs], [names[role] for role in op.outputs])
