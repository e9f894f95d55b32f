"""This pass fuses attention blocks, and removes the padding from those that allow it."""

from collections import defaultdict
from dataclasses import replace

from mixq_onnx.graph.editor import Editor
from mixq_onnx.passes.attention.axis_origins import analyse
from mixq_onnx.passes.attention.block import Unproved
from mixq_onnx.passes.attention.fuse import fuse_from
from mixq_onnx.passes.attention.lower import Lowered
from mixq_onnx.passes.attention.options import AttentionOptions
from mixq_onnx.passes.attention.report import AttentionBlock, listed_reasons
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.padding.packing import Padding, is_packed
from mixq_onnx.support.errors import MixQError


def remove_padding(editor: Editor, options: AttentionOptions) -> list[AttentionBlock]:
    """Fuse every block, and pack those that allow it.

    A block is first fused as if its results for padding didn't matter. If it then keeps its padding, they do, and all
    is done again.
    """
    model = editor.model
    kept: dict[int, Declined] = {}
    while True:
        blocks, lowered = fuse_from(editor, model, options, kept)
        origins = analyse(editor, editor.finish())
        padding = Padding(editor, origins, options)
        declined = _plan(padding, editor, {i: block for i, block in lowered.items() if i not in kept})
        kept |= declined
        again = (lowered[index] for index in declined)
        if not any(block.mask.padding and block.op.layout == "packed" for block in again):
            break
    ops = padding.apply()
    for index, block in lowered.items():
        if index in kept:
            blocks[index] = replace(blocks[index], reason=str(kept[index]))
        else:
            blocks[index] = replace(blocks[index], op_type=ops[block.output].name)
    is_hopeless = all(block.reason for block in blocks) and not any(isinstance(why, Unproved) for why in kept.values())
    if is_hopeless and not options.keep_outputs:
        raise MixQError(f"{model.name}: --remove-padding applies to no block ({listed_reasons(blocks)})")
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
        try:
            padding.plan({lowered[index].output: lowered[index].mask for index in group}, mask_input)
        except Declined as reason:
            declined |= dict.fromkeys(group, reason)
    return declined
