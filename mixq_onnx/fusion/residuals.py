"""A residual Add that no norm took joins the epilogue of the layer before it."""

from dataclasses import replace

from mixq_onnx.fusion.editor import Editor
from mixq_onnx.graph.walk import is_op
from mixq_onnx.ops.fused import FUSIONS, fusion_of


def fuse_residuals(editor: Editor) -> None:
    for layer in editor.fusable_layers():
        y, before = layer.node.output[0], fusion_of(layer.op)
        add, fusion = editor.flow.only_reader(y), replace(before, residual=True)
        if not add or not is_op(add, "Add") or before.residual or fusion not in FUSIONS:
            continue
        taken = add.output[0] not in editor.flow.producer  # by the layer behind its other operand
        if not taken and editor.shapes.same(*add.input):
            editor.convert(layer, fusion, {"residual": add.input[add.input[0] == y], "y": add.output[0]}, {})
