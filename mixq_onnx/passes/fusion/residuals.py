"""A residual Add that no norm took joins the epilogue of the layer before it."""

from dataclasses import replace

from mixq_onnx.graph.editor import Editor
from mixq_onnx.ops.fused import FUSIONS, fusion_of
from mixq_onnx.passes.fusion.fused_node import convert, fusable_layers, is_residual


def fuse_residuals(editor: Editor) -> None:
    for layer in fusable_layers(editor):
        y, before = layer.node.output[0], fusion_of(layer.op)
        add, fusion = editor.flow.only_reader(y), replace(before, residual=True)
        if not add or before.residual or fusion not in FUSIONS or not is_residual(editor, add):
            continue
        if add.output[0] in editor.flow.producer:  # or else the layer behind its other operand has taken it
            convert(editor, layer, fusion, {"residual": add.input[add.input[0] == y], "y": add.output[0]})
