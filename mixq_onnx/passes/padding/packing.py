"""This module runs an encoder on its real tokens alone.

Attention under a mask of keys, and the row-wise nodes around it, form a region. Values are packed where they enter it
and unpacked, with zeros for padding, where they leave. Positions are in the embedding, or in RoPE's tables, whose
rows are packed too, so any mask will do.
"""

from dataclasses import replace

import numpy as np
from onnx import NodeProto, TensorProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.quantized import change_op
from mixq_onnx.graph.walk import all_graphs, is_op
from mixq_onnx.ops.attention import Attention
from mixq_onnx.passes.attention.axis_origins import Origins
from mixq_onnx.passes.attention.block import Unproved
from mixq_onnx.passes.attention.expression_writer import ExpressionWriter
from mixq_onnx.passes.attention.expressions import Expression, Number, Step, counting, step
from mixq_onnx.passes.attention.mask_inputs import PaddingMask
from mixq_onnx.passes.attention.masks import Mask, lengths_of
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.padding.leaks import Leaks
from mixq_onnx.passes.padding.rowwise import RowWise

CUT_TO_REAL_TOKENS = "This cuts the list of rows down to the real tokens."
"""The doc string by which a later pass finds that Slice."""
_FIRST_AXIS, _SECOND_AXIS = (Number(axis, np.dtype(np.int64)) for axis in (0, 1))

_Nodes = list[tuple[NodeProto, list[str]]]
"""Each with those of its inputs that have a row for each token."""


class Padding:
    def __init__(self, editor: Editor, origins: Origins, *, right_padded: bool) -> None:
        self._editor, self._origins, self._right_padded = editor, origins, right_padded
        self._writer = ExpressionWriter(editor)
        self._edits: list[tuple[Expression, RowWise, _Nodes]] = []
        self._masks: dict[str, Mask] = {}

    def plan(self, masks: dict[str, Mask], mask: PaddingMask) -> None:
        """Prepare to pack the blocks with these outputs and masks, all from this input, or decline them all."""
        flow, blocks = self._editor.flow, list(masks)
        real = masks[blocks[0]].real
        assert real
        if len({flow.scope[name] for name in blocks}) > 1:
            raise Declined("its blocks lie in different subgraphs")
        rows = RowWise(self._editor, blocks[0])
        if not all(self._editor.shapes.same_rows(blocks[0], name) for name in blocks):
            raise Unproved("the graph doesn't prove that its blocks have the same tokens")
        graph = list(all_graphs(self._editor.graph))[flow.scope[blocks[0]]]
        nodes = [(node, node.input[:1] if node.output[0] in blocks else rows.token_inputs(node)) for node in graph.node]
        leaks = Leaks(self._editor, self._origins, mask, blocks, right_padded=self._right_padded)
        zeroed = _following(nodes, blocks, leaks)
        leaks.check(zeroed)
        region = self._with_feeders(nodes, zeroed)
        if any(node.output[0] in region for _, _, others in self._edits for node, _ in others):
            raise Unproved("it shares nodes with the blocks of another mask")
        self._masks |= masks
        self._edits.append((real, rows, [(node, inputs) for node, inputs in nodes if node.output[0] in region]))

    def apply(self) -> None:
        for real, rows, region in self._edits:
            self._pack(real, rows, region)

    def _with_feeders(self, nodes: _Nodes, region: set[str]) -> set[str]:
        """Add the outputs of the row-wise nodes that do nothing but make rows of tokens for the region."""
        flow, region = self._editor.flow, set(region)
        rows_of = {node.output[0]: inputs for node, inputs in nodes}
        for node, inputs in reversed(nodes):
            uses = [(name, reader.output[0]) for name in node.output if name for reader in flow.readers[name]]
            is_private = flow.graph_outputs.isdisjoint(node.output)
            if inputs and is_private and all(reader in region and name in rows_of[reader] for name, reader in uses):
                region.update(filter(None, node.output))
        return region

    def _pack(self, real: Expression, rows: RowWise, region: _Nodes) -> None:
        writer, (kept, places, offsets) = self._writer, _indices(real)
        packed: dict[str, Expression] = {}
        writer.describe(kept, CUT_TO_REAL_TOKENS)
        for node, inputs in region:
            outputs = {name: self._editor.release(name) for name in node.output if name}
            for name in inputs:
                packed.setdefault(name, step("Gather", step("Flatten", name, axis=-1), kept))
            node.input[:] = [writer.write(packed[name], node) if name in inputs else name for name in node.input]
            if op := Attention.named(node.op_type):
                mask = self._masks[next(iter(outputs))]
                change_op(node, without_padding(op, mask))
                node.input[1:2] = [writer.write(value, node) for value in (offsets, mask.shared) if value]
                if op.rope:
                    node.input[-2:] = [writer.write(_packed_table(name, real, kept), node) for name in node.input[-2:]]
            rows.adapt(node)
            for name, value in outputs.items():
                unpacked = step("Gather", step("Pad", value, (1, 0, 0, 0)), places)
                writer.define(name, step("Flatten", unpacked, axis=2) if rows.is_flat(name) else unpacked, node)
            packed |= outputs


def _following(nodes: _Nodes, blocks: list[str], leaks: Leaks) -> set[str]:
    """Return the outputs of the blocks and of the row-wise nodes after them.

    A node that puts something other than 0 in the place of padding stays outside, so that later nodes still find it.
    """
    found = set(blocks)
    for node, inputs in nodes:
        fills_padding = not is_op(node, "Mul") and any(map(leaks.repeats_the_mask, inputs))
        if not found.isdisjoint(inputs) and not fills_padding:
            found.update(filter(None, node.output))
    return found


def _indices(real: Expression) -> tuple[Step, Step, Step]:
    """Return the rows to keep [T], each position's packed row counted from 1 or else 0 [B,S], and the offsets [B+1].

    TensorRT-RTX has neither NonZero nor Compress, so the real rows are moved to the front and cut off there. Every
    other op here runs on the GPU in ONNX Runtime, as a CUDA graph needs.
    """
    lengths = lengths_of(real)
    count, starts = step("ReduceSum", lengths), step("CumSum", lengths, _FIRST_AXIS, exclusive=1)
    so_far = step("Add", step("CumSum", real, _SECOND_AXIS), step("Unsqueeze", starts, (1,)))
    flat, flat_so_far = step("Reshape", real, (-1,)), step("Reshape", so_far, (-1,))
    rows = step("Cast", counting(step("Shape", flat)), to=TensorProto.INT32)
    if_real = step("Sub", flat_so_far, Number(1, np.dtype(np.int32)))
    if_padding = step("Sub", step("Add", count, rows), flat_so_far)
    targets = step("Where", step("Cast", flat, to=TensorProto.BOOL), if_real, if_padding)
    kept = step("Slice", step("ScatterElements", rows, targets, rows), (0,), step("Cast", count, to=TensorProto.INT64))
    return kept, step("Mul", so_far, real), step("Concat", starts, count, axis=0)


def _packed_table(table: str, real: Expression, kept: Step) -> Step:
    """Return the rows [T,R] of the real tokens in one of RoPE's tables, which the sequences may share."""
    whole = step("Expand", table, step("Concat", step("Shape", real), (1,), axis=0))
    return step("Gather", step("Flatten", whole, axis=-1), kept)


def without_padding(op: Attention, mask: Mask) -> Attention:
    return replace(op, layout="varlen", mask="bias" if mask.shared else None)


def is_packed(node: NodeProto) -> bool:
    return (op := Attention.named(node.op_type)) is not None and op.layout == "packed"
