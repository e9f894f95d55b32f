"""This pass drops the Reshapes around a layer that was a Gemm, since a MixQ node takes any leading dimensions."""

from collections.abc import Iterator

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.graph.walk import is_op
from mixq_onnx.passes.base import Declined, Match
from mixq_onnx.passes.fusion.fused_node import each_layer


def drop_reshapes(editor: Editor) -> Iterator[Match]:
    return each_layer(editor, "Reshape pair", _drop_reshapes)


def _drop_reshapes(editor: Editor, layer: QuantizedNode) -> bool:
    node, shapes = layer.node, editor.shapes
    before, after = editor.made_by(node.input[0], node, "Reshape", "Flatten"), editor.flow.only_reader(node.output[0])
    if not (before and after and is_op(after, "Reshape") and layer.op.is_plain):
        return False
    x, y = before.input[0], after.output[0]
    if not shapes.same_rows(x, y) or (shapes.width(x), shapes.width(y)) != (layer.k, layer.n):
        raise Declined("the graph doesn't prove that they only regroup the layer's rows")
    editor.connect(node, [x, *node.input[1:]], [y])
    return True
