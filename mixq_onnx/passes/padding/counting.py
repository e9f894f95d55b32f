"""This pass keeps the number of real tokens on the GPU, so that a model without padding can replay as a CUDA graph.

`--remove-padding` moves the real tokens to the front and cuts off the rest, which makes shapes depend on the mask's
contents. Here the cut goes, and each layer is told the count instead. The rows past it then hold anything. No result
reads them, since every node between the packing and the unpacking treats each token, or each sequence, alone.
"""

from collections.abc import Iterator

from onnx import NodeProto

from mixq_onnx.graph.quantized import change_op
from mixq_onnx.graph.walk import is_op
from mixq_onnx.ops import Op, op_of
from mixq_onnx.ops.packing import MoveRows
from mixq_onnx.passes.attention.axes import POINTWISE
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.padding.packing import CUT_TO_REAL_TOKENS
from mixq_onnx.passes.padding.rowwise import ALONG_A_ROW
from mixq_onnx.passes.rule import NodeRule


class CountOnGpu(NodeRule[list[tuple[NodeProto, Op]]]):
    kind = "padding"

    def find(self) -> Iterator[NodeProto]:
        for cut in self.editor.nodes("Slice"):
            if cut.doc_string == CUT_TO_REAL_TOKENS and self.editor.made_by(cut.input[2], cut, "Cast"):
                yield cut

    def check(self, cut: NodeProto) -> list[tuple[NodeProto, Op]]:
        """Return the readers of packed tokens that need the count, with their new ops. Decline if one can't take it."""
        flow = self.editor.flow
        nodes = {node.output[0]: node for node in flow.readers[cut.output[0]]}
        values = list(nodes)
        for value in values:
            if value in flow.graph_outputs:
                raise Declined("packed tokens are an output")
            for node in flow.readers[value]:
                if _unpacks(node) or node.output[0] in nodes:
                    continue
                if not (_with_count(node) or is_op(node, "ReduceMean", *POINTWISE, *ALONG_A_ROW)):
                    raise Declined(f"a {node.op_type} would otherwise work on the padding too")
                nodes[node.output[0]] = node
                values += filter(None, node.output)
        return [(node, op) for node in nodes.values() if (op := _with_count(node)) and op.name != node.op_type]

    def replace(self, cut: NodeProto, readers: list[tuple[NodeProto, Op]]) -> str:
        count = self.editor.flow.producer[cut.input[2]].input[0]
        for node, counted in readers:
            change_op(node, counted)
            node.input.append(count)
        self.editor.reroute(cut.output[0], cut.input[0])
        return "Identity"


def _unpacks(node: NodeProto) -> bool:
    """Where standard ops unpack, they start with a Pad."""
    return is_op(node, "Pad") or op_of(node.op_type) == MoveRows(unpacks=True)


def _with_count(node: NodeProto) -> Op | None:
    return op.with_count() if (op := op_of(node.op_type)) else None
