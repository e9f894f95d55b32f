"""Running the pass, and saying what became of each block."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from onnx import NodeProto

from mixq_onnx.attention.block import Block, Declined
from mixq_onnx.attention.expressions import Expression
from mixq_onnx.attention.lower import Lowering
from mixq_onnx.attention.options import Options
from mixq_onnx.attention.padding import VARLEN, Padding, is_packed
from mixq_onnx.attention.report import AttentionBlock, listed_reasons
from mixq_onnx.attention.spelled import chain_of, spelled_block
from mixq_onnx.attention.standard import standard_block
from mixq_onnx.errors import MixQError
from mixq_onnx.fusion.editor import Editor
from mixq_onnx.fusion.fuse import with_opset
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.prepare import inline_all
from mixq_onnx.graph.rewrite import define_ops
from mixq_onnx.graph.walk import all_nodes, assign, is_op
from mixq_onnx.ops.attention import ATTENTION

_LARGEST_SETTING = 16  # elements of a scale, a shape or a list of axes


def fuse_attention(model: Model, options: Options) -> tuple[Model, tuple[AttentionBlock, ...]]:
    """Of a prepared model, which comes back as it is if no block is fused. No layer's weight is read."""
    if not options:
        return model, ()
    editor = Editor(_laid_open(model))
    lowering = Lowering(editor, options)
    blocks: dict[str, AttentionBlock] = {}  # by output, like the masks
    masks: dict[str, Expression | None] = {}
    for node, found in list(_find(editor)):  # all are read before the first is lowered, which renames values
        key = node.name or node.output[0]
        try:
            if isinstance(found, Declined):
                raise found
            op_type, output, real = lowering.lower(found)
            blocks[output], masks[output] = AttentionBlock(key, op_type), real
        except Declined as declined:
            blocks[node.output[0]], masks[node.output[0]] = AttentionBlock(key, None, str(declined)), None
    editor.settle()
    if any(block.op_type for block in blocks.values()):
        model = editor.model
        define_ops(model.proto)
    if options.remove_padding:
        model = _without_padding(model, blocks, masks)
    return model, tuple(blocks.values())


def check_padding(source: Model, options: Options) -> None:
    """Raises before the long work if --remove-padding can't apply."""
    if options.remove_padding:
        fuse_attention(source, options)


def _laid_open(model: Model) -> Model:
    """A copy with no attention hidden in a function.

    Small initializers stop being inputs too, since a new value for one would not reach a fused node.
    """
    model = with_opset(model)
    hidden = any(is_op(node, "Attention", "Softmax") for body in model.proto.functions for node in all_nodes(body))
    model = inline_all(model) if hidden else model.copy()
    graph = model.proto.graph
    small = {tensor.name for tensor in graph.initializer if math.prod(tensor.dims) <= _LARGEST_SETTING}
    assign(graph.input, [value for value in graph.input if value.name not in small])
    return model


def _find(editor: Editor) -> Iterator[tuple[NodeProto, Block | Declined]]:
    for node in all_nodes(editor.model.proto.graph):
        try:
            if is_op(node, "Attention"):
                yield node, standard_block(editor, node)
            elif is_op(node, "Softmax") and (chain := chain_of(editor, node)):
                yield node, spelled_block(editor, chain)
            elif "Attention" in node.op_type:
                raise Declined("already fused" if node.op_type in ATTENTION else f"it is an op of {node.domain}")
        except Declined as declined:
            yield node, declined


def _without_padding(model: Model, blocks: dict[str, AttentionBlock], masks: dict[str, Expression | None]) -> Model:
    """Updates `blocks`."""
    editor = Editor(model)
    padding, groups = Padding(editor, masks), defaultdict(list)
    for output, block in blocks.items():
        if block.op_type and not is_packed(editor.flow.producer[output]):
            blocks[output] = replace(block, reason="its Q, K and V aren't plain projections of the same tokens")
        elif real := masks[output]:
            groups[real].append(output)
        elif block.op_type:
            blocks[output] = replace(block, reason="it has no mask of padding alone")
    for real, outputs in groups.items():
        try:
            padding.plan(real)
            change = {"op_type": VARLEN.name}
        except Declined as declined:
            change = {"reason": str(declined)}
        blocks |= {output: replace(blocks[output], **change) for output in outputs}
    if all(block.reason for block in blocks.values()):
        raise MixQError(f"{model.name}: --remove-padding applies to no block ({listed_reasons(blocks.values())})")
    padding.apply()
    editor.settle()
    define_ops(editor.model.proto)
    return editor.model
