"""Running an encoder on its real tokens alone.

Attention under a mask of keys, and the row-wise nodes around it, form a region. Values are packed where they enter it
and unpacked, with zeros for padding, where they leave. Positions are already in the embedding, so any mask will do.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from onnx import NodeProto, TensorProto

from mixq_onnx.attention.block import Declined
from mixq_onnx.attention.expressions import Expression, Number, Step, counting, step
from mixq_onnx.attention.masks import lengths_of
from mixq_onnx.attention.rowwise import RowWise
from mixq_onnx.attention.writer import Writer
from mixq_onnx.fusion.editor import Editor
from mixq_onnx.graph.walk import all_graphs, is_op, reads
from mixq_onnx.ops.attention import ATTENTION, Attention

VARLEN = Attention("varlen")
_FIRST_AXIS, _SECOND_AXIS = (Number(axis, np.dtype(np.int64)) for axis in (0, 1))

_Nodes = list[tuple[NodeProto, list[str]]]
"""Each with those of its inputs that have a row for each token."""


class Padding:
    def __init__(self, editor: Editor, masks: Mapping[str, Expression | None]) -> None:
        """`masks` has the output of every attention block, fused or not, and which keys are real if that is known."""
        self._editor, self._masks, self._writer = editor, masks, Writer(editor)
        self._zeroed: set[str] = set()
        self._edits: list[tuple[Expression, RowWise, _Nodes]] = []

    def plan(self, real: Expression) -> None:
        """Prepare to pack the blocks that have this mask, or decline them all."""
        flow = self._editor.flow
        blocks = [name for name, mask in self._masks.items() if mask == real and is_packed(flow.producer[name])]
        if len({flow.scope[name] for name in blocks}) > 1:
            raise Declined("its blocks lie in different subgraphs")
        nodes = list(all_graphs(self._editor.model.proto.graph))[flow.scope[blocks[0]]].node
        rows = RowWise(self._editor, blocks[0])
        inputs = [node.input[:1] if node.output[0] in blocks else rows.token_inputs(node) for node in nodes]
        region = self._region(list(zip(nodes, inputs, strict=True)), blocks)
        self._zeroed = self._spread(nodes, region, real)
        self._edits.append((real, rows, region))

    def apply(self) -> None:
        for real, rows, region in self._edits:
            self._pack(real, rows, region)

    def _region(self, nodes: _Nodes, blocks: list[str]) -> _Nodes:
        """The blocks, the row-wise nodes after them, and those before them that serve nothing else."""
        flow, packed = self._editor.flow, set(blocks)
        for node, inputs in nodes:
            if not packed.isdisjoint(inputs):
                packed.update(filter(None, node.output))
        for node, inputs in reversed(nodes):
            readers = [reader for name in node.output if name for reader in flow.readers[name]]
            if inputs and flow.graph_outputs.isdisjoint(node.output) and all(r.output[0] in packed for r in readers):
                packed.update(filter(None, node.output))
        return [(node, inputs) for node, inputs in nodes if node.output[0] in packed]

    def _spread(self, nodes: Sequence[NodeProto], region: _Nodes, real: Expression) -> set[str]:
        """The values that depend on zeroed padding. Real tokens would change if any came back to a block."""
        inside = {name for node, _ in region for name in node.output}
        zeroed, cause = set(self._zeroed), "another mask's padding"
        for node in nodes:
            output = node.output[0]
            hides_padding = self._masks.get(output) == real  # as a decoder's attention over the encoder does
            read = zeroed.intersection(node.input[:1] if hides_padding else reads(node))
            if output in inside:
                if read - inside or output in zeroed:
                    raise Declined(f"{cause} between its blocks may mix padding into real tokens")
            elif not read or is_op(node, "Shape"):
                continue
            elif output in self._masks:
                raise Declined("a later block doesn't hide the same padding")
            elif read <= inside:
                cause = f"a {node.op_type}"
            zeroed.update(filter(None, node.output))
        return zeroed

    def _pack(self, real: Expression, rows: RowWise, region: _Nodes) -> None:
        writer, (kept, places, offsets) = self._writer, _indices(real)
        packed: dict[str, Expression] = {}
        for node, inputs in region:
            outputs = {name: writer.release(name) for name in node.output if name}
            for name in inputs:
                packed.setdefault(name, step("Gather", step("Flatten", name, axis=-1), kept))
            node.input[:] = [writer.write(packed[name], node) if name in inputs else name for name in node.input]
            if node.op_type in ATTENTION:
                node.op_type, node.input[1] = VARLEN.name, writer.write(offsets, node)
            rows.adapt(node)
            for name, value in outputs.items():
                unpacked = step("Gather", step("Pad", value, (1, 0, 0, 0)), places)
                writer.define(name, step("Flatten", unpacked, axis=2) if rows.is_flat(name) else unpacked, node)
            packed |= outputs


def _indices(real: Expression) -> tuple[Step, Step, Step]:
    """The rows to keep [T], each position's packed row counted from 1 or else 0 [B,S], and the offsets [B+1].

    TensorRT-RTX has neither NonZero nor Compress, so the real rows are moved to the front and cut off there.
    """
    flat = step("Reshape", real, (-1,))
    count, so_far = step("ReduceSum", flat), step("CumSum", flat, _FIRST_AXIS)
    rows = step("Cast", counting(step("Shape", flat)), to=TensorProto.INT32)
    if_real = step("Sub", so_far, Number(1, np.dtype(np.int32)))
    if_padding = step("Sub", step("Add", count, rows), so_far)
    targets = step("Where", step("Cast", flat, to=TensorProto.BOOL), if_real, if_padding)
    kept = step("Slice", step("ScatterElements", rows, targets, rows), (0,), step("Cast", count, to=TensorProto.INT64))
    offsets = step("Pad", step("CumSum", lengths_of(real), _FIRST_AXIS), (1, 0))
    starts = step("Unsqueeze", step("Slice", offsets, (0,), (-1,)), (1,))
    return kept, step("Mul", step("Add", step("CumSum", real, _SECOND_AXIS), starts), real), offsets


def is_packed(node: NodeProto) -> bool:
    return node.op_type in ATTENTION and ATTENTION[node.op_type].layout == "packed"
