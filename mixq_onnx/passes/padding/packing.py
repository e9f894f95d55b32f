"""This module runs an encoder on its real tokens alone.

Attention under a mask of keys, and the row-wise nodes around it, form a region. Values are packed where they enter it
and unpacked, with zeros for what was dropped, where they leave. Positions are in the embedding, or in RoPE's tables,
whose rows are packed too, so any mask will do.

A window or a position bias needs the tokens in their places, and a node that takes the first token needs that row even
if it is padding. Then sequences are only trimmed, as `TokenOrder` defines, and attention keeps its bias.
"""

from dataclasses import replace
from typing import NamedTuple

from onnx import NodeProto, TensorProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import FLOATS, dtype_of
from mixq_onnx.graph.quantized import change_op
from mixq_onnx.graph.walk import all_graphs, attributes, is_op
from mixq_onnx.ops.attention import Attention
from mixq_onnx.ops.packing import MoveRows, TokenOrder
from mixq_onnx.passes.attention.axis_origins import Origins
from mixq_onnx.passes.attention.block import Unproved
from mixq_onnx.passes.attention.expression_writer import ExpressionWriter
from mixq_onnx.passes.attention.expressions import Expression, Step, step
from mixq_onnx.passes.attention.mask_inputs import PaddingMask
from mixq_onnx.passes.attention.masks import Mask
from mixq_onnx.passes.attention.options import AttentionOptions
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.padding.leaks import Leaks
from mixq_onnx.passes.padding.rowwise import RowWise

CUT_TO_REAL_TOKENS = "This cuts the list of rows down to the real tokens."
"""The doc string by which a later pass finds that Slice."""

_Nodes = list[tuple[NodeProto, list[str]]]
"""Each with those of its inputs that have a row for each token."""


class _Region(NamedTuple):
    masks: dict[str, Mask]
    """By the output of each attention node."""
    trims: bool
    rows: RowWise
    nodes: _Nodes


class Padding:
    def __init__(self, editor: Editor, origins: Origins, options: AttentionOptions) -> None:
        self._editor, self._origins, self._options = editor, origins, options
        self._writer = ExpressionWriter(editor)
        self._regions: list[_Region] = []

    def plan(self, masks: dict[str, Mask], mask: PaddingMask) -> None:
        """Prepare to pack the blocks with these outputs and masks, all from this input, or decline them all."""
        flow, blocks, options = self._editor.flow, list(masks), self._options
        if len({flow.scope[name] for name in blocks}) > 1:
            raise Declined("its blocks lie in different subgraphs")
        if not all(self._editor.shapes.same_rows(blocks[0], name) for name in blocks):
            raise Unproved("the graph doesn't prove that its blocks have the same tokens")
        needs_places = options.keep_outputs or any(each.counts_positions for each in masks.values())
        try:
            region = self._region(masks, mask, trims=needs_places and not options.right_padded)
        except Unproved:
            if options.right_padded or needs_places:
                raise
            region = self._region(masks, mask, trims=True)
        taken = {node.output[0] for other in self._regions for node, _ in other.nodes}
        if any(node.output[0] in taken for node, _ in region.nodes):
            raise Unproved("it shares nodes with the blocks of another mask")
        self._regions.append(region)

    def apply(self) -> dict[str, Attention]:
        """Pack all that was planned, and return the new op of each block by its output."""
        return {name: op for region in self._regions for name, op in self._pack(region).items()}

    def _region(self, masks: dict[str, Mask], mask: PaddingMask, *, trims: bool) -> _Region:
        editor, blocks, options = self._editor, list(masks), self._options
        rows, graph = RowWise(editor, blocks[0]), list(all_graphs(editor.graph))[editor.flow.scope[blocks[0]]]
        nodes = [(node, node.input[:1] if node.output[0] in blocks else rows.token_inputs(node)) for node in graph.node]
        # A causal node is the source's equal only for queries that see a real key.
        keeps_first = options.right_padded or (trims and not any(each.causal for each in masks.values()))
        leaks = Leaks(editor, self._origins, mask, blocks, options, keeps_first_token=keeps_first)
        zeroed = _following(nodes, blocks, leaks)
        leaks.check(zeroed)
        inside = self._with_feeders(nodes, zeroed)
        return _Region(masks, trims, rows, [(node, inputs) for node, inputs in nodes if node.output[0] in inside])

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

    def _pack(self, region: _Region) -> dict[str, Attention]:
        editor, writer = self._editor, self._writer
        order, places, offsets, count = self._number_tokens(region)
        kept = step("Slice", order, (0,), step("Cast", count, to=TensorProto.INT64))
        writer.describe(kept, CUT_TO_REAL_TOKENS)
        packed: dict[str, Expression] = {}
        ops = {}
        for node, inputs in region.nodes:
            outputs = {name: editor.release(name) for name in node.output if name}
            for name in inputs:
                by_sequence = step("Unsqueeze", name, (0,)) if region.rows.is_flat(name) else name
                packed.setdefault(name, _packed(by_sequence, kept, editor.element_type(name)))
            node.input[:] = [writer.write(packed[name], node) if name in inputs else name for name in node.input]
            if op := Attention.named(node.op_type):
                block = next(iter(outputs))
                bias = node.input[1] if region.trims else region.masks[block].shared
                ops[block] = replace(op, layout="varlen", mask="bias" if bias else None)
                change_op(node, ops[block])
                node.input[1:2] = [writer.write(value, node) for value in (offsets, bias) if value]
                if op.rope:
                    tables = (_packed(name, kept, attributes(node)["dtype"]) for name in node.input[-2:])
                    node.input[-2:] = [writer.write(table, node) for table in tables]
            region.rows.adapt(node)
            for name, value in outputs.items():
                unpacked = _unpacked(value, places, editor.element_type(name))
                writer.define(name, step("Flatten", unpacked, axis=2) if region.rows.is_flat(name) else unpacked, node)
            packed |= outputs
        return ops

    def _number_tokens(self, region: _Region) -> list[str]:
        """Add the region's `TokenOrder`, and return its outputs."""
        block, mask = next(iter(region.masks.items()))
        beside, op = self._editor.flow.producer[block], TokenOrder(region.trims)
        assert mask.real
        b, settings = self._editor.builder("padding"), op.attributes({}, dtype_of(attributes(beside)["dtype"]))
        outputs = b.several(len(op.outputs), op.name, self._writer.write(mask.real, beside), **settings)
        self._editor.insert(beside, b.nodes)
        return outputs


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


def _packed(value: Expression, kept: Step, element_type: int) -> Step:
    if element_type not in FLOATS:
        return step("Gather", step("Flatten", value, axis=-1), kept)
    return _moved(MoveRows(unpacks=False), value, kept, element_type)


def _unpacked(value: str, places: str, element_type: int) -> Step:
    if element_type not in FLOATS:  # A place of -1 takes the added row.
        return step("Gather", step("Pad", value, (0, 0, 1, 0)), places)
    return _moved(MoveRows(unpacks=True), value, places, element_type)


def _moved(op: MoveRows, value: Expression, indices: Expression, element_type: int) -> Step:
    return step(op.name, value, indices, **op.attributes({}, dtype_of(element_type)))


def is_packed(node: NodeProto) -> bool:
    return (op := Attention.named(node.op_type)) is not None and op.layout == "packed"
