"""This pass fuses attention blocks, and says what became of each."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace

from onnx import NodeProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.prepare import inline_all
from mixq_onnx.graph.shapes.vectors import TYPES
from mixq_onnx.graph.walk import all_nodes, drop, is_op
from mixq_onnx.ops.builder import is_mixq
from mixq_onnx.passes.attention.axis_origins import Origins, analyse
from mixq_onnx.passes.attention.block import Block, Unproved
from mixq_onnx.passes.attention.lower import Lowered, Lowering
from mixq_onnx.passes.attention.match_decomposed import chain_of, decomposed_block
from mixq_onnx.passes.attention.match_onnx_op import onnx_op_block
from mixq_onnx.passes.attention.options import AttentionOptions
from mixq_onnx.passes.attention.padding import VARLEN, Padding, is_packed
from mixq_onnx.passes.attention.report import AttentionBlock, listed_reasons
from mixq_onnx.passes.base import Declined
from mixq_onnx.support.errors import MixQError

_LARGEST_SETTING = 16  # elements of a shape or a list of axes


def fuse_blocks(editor: Editor, options: AttentionOptions) -> list[AttentionBlock]:
    if options.remove_padding:
        return _without_padding(editor, editor.model, options)
    return _fused(editor, editor.model, options, ())[0]


def laid_open(model: Model) -> Model:
    """Return a copy with no attention hidden in a function.

    Stored shapes and axes stop being inputs too, since the proofs rest on their values.
    """
    hidden = any(is_op(node, "Attention", "Softmax") for body in model.proto.functions for node in all_nodes(body))
    model = inline_all(model) if hidden else model.copy()
    graph = model.proto.graph
    vectors = (tensor for tensor in graph.initializer if tensor.data_type in TYPES and len(tensor.dims) < 2)
    settings = {tensor.name for tensor in vectors if math.prod(tensor.dims) <= _LARGEST_SETTING}
    drop(graph.input, settings)
    return model


def _find(editor: Editor, origins: Origins) -> Iterator[tuple[NodeProto, Block | Declined]]:
    for node in editor.nodes():
        try:
            if is_op(node, "Attention"):
                yield node, onnx_op_block(editor, origins, node)
            elif is_op(node, "Softmax") and (chain := chain_of(editor, node)):
                yield node, decomposed_block(editor, origins, chain)
            elif "Attention" in node.op_type:
                raise Declined("already fused" if is_mixq(node.op_type) else f"it is an op of {node.domain}")
        except Declined as declined:
            yield node, declined


def _fused(
    editor: Editor, model: Model, options: AttentionOptions, padded: Collection[int]
) -> tuple[list[AttentionBlock], dict[int, Lowered]]:
    """Fuse every block, and also return the fused by index. Under --remove-padding only the `padded` keep theirs."""
    origins = analyse(editor, model)
    lowering = Lowering(editor, origins, options)
    blocks, ready, lowered = [], {}, {}
    for index, (node, found) in enumerate(_find(editor, origins)):
        blocks.append(AttentionBlock(node.name or node.output[0], None))
        try:
            if isinstance(found, Declined):
                raise found
            loses_padding = options.remove_padding and bool(found.by_token) and index not in padded
            ready[index] = found, lowering.mask(found, loses_padding=loses_padding)
        except Declined as declined:
            blocks[index] = replace(blocks[index], reason=str(declined))
    for index, (block, mask) in ready.items():  # only now, since lowering renames values
        lowered[index] = lowering.lower(block, mask)
        blocks[index] = replace(blocks[index], op_type=lowered[index].op.name, padding=mask.padding)
    return blocks, lowered


def _without_padding(editor: Editor, model: Model, options: AttentionOptions) -> list[AttentionBlock]:
    """Fuse every block, and pack those that allow it.

    A block is first fused as if its results for padding didn't matter. If it then keeps its padding, they do, and all
    is done again.
    """
    kept: dict[int, Declined] = {}
    while True:
        blocks, lowered = _fused(editor, model, options, kept)
        origins = analyse(editor, editor.finish())
        padding = Padding(editor, origins, right_padded=options.right_padded)
        declined = _plan(padding, editor, {i: block for i, block in lowered.items() if i not in kept})
        kept |= declined
        again = (lowered[index] for index in declined)
        if not any(block.mask.padding and block.op.layout == "packed" for block in again):
            break
    for index in lowered:
        change = {"reason": str(kept[index])} if index in kept else {"op_type": VARLEN.name}
        blocks[index] = replace(blocks[index], **change)  # type: ignore[arg-type]
    if all(block.reason for block in blocks) and not any(isinstance(reason, Unproved) for reason in kept.values()):
        raise MixQError(f"{model.name}: --remove-padding applies to no block ({listed_reasons(blocks)})")
    padding.apply()
    return blocks


def _plan(padding: Padding, editor: Editor, lowered: dict[int, Lowered]) -> dict[int, Declined]:
    """Plan to pack the blocks of each mask together, and return why the others keep their padding."""
    declined, groups = {}, defaultdict(list)
    for index, (_, output, mask) in lowered.items():
        if not is_packed(editor.flow.producer[output]):
            declined[index] = Declined("its Q, K and V aren't plain projections of the same tokens")
        elif mask.padding:
            groups[mask.padding].append(index)
        else:
            declined[index] = mask.doubt or Declined("it has no mask of padding alone")
    for mask_input, group in groups.items():
        real = lowered[group[0]].mask.real
        assert real
        try:
            padding.plan([lowered[index].output for index in group], mask_input, real)
        except Declined as reason:
            declined |= dict.fromkeys(group, reason)
    return declined
