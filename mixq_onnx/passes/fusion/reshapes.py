"""Dropping the Reshapes around a layer that was a Gemm. A MixQ node takes any leading dimensions."""

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.walk import is_op


def drop_reshapes(editor: Editor) -> None:
    shapes = editor.shapes
    for layer in editor.layers():
        node = layer.node
        before = editor.made_by(node.input[0], node, "Reshape", "Flatten")
        after = editor.flow.only_reader(node.output[0])
        if before and after and is_op(after, "Reshape") and layer.is_plain:
            x, y = before.input[0], after.output[0]
            if shapes.same_rows(x, y) and (shapes.width(x), shapes.width(y)) == (layer.k, layer.n):
                editor.connect(node, [x, *node.input[1:]], [y])
