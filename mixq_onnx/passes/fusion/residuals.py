"""This pass moves a residual Add that no norm took into the epilogue of the layer before it."""

from collections.abc import Iterator
from dataclasses import replace

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.graph.walk import is_op
from mixq_onnx.passes.base import Declined, Match
from mixq_onnx.passes.fusion.fused_node import check_fusable, convert, each_layer, is_residual


def fuse_residuals(editor: Editor) -> Iterator[Match]:
    return each_layer(editor, "Add", _fuse_residual)


def _fuse_residual(editor: Editor, layer: QuantizedNode) -> bool:
    add, before = editor.flow.only_reader(y := layer.node.output[0]), layer.op.fusion
    if not add or not is_op(add, "Add") or before.residual or any(name in editor.constants for name in add.input):
        return False
    if add.output[0] not in editor.flow.producer:  # The layer behind its other operand has taken it.
        return False
    if not is_residual(editor, add):
        raise Declined("the graph doesn't prove that its operands have one shape")
    check_fusable(layer, fusion := replace(before, residual=True))
    convert(editor, layer, fusion, {"residual": add.input[1 if add.input[0] == y else 0], "y": add.output[0]})
    return True
