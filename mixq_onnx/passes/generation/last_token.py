"""This pass lets a decoder's head run on each sequence's last token alone, which is all that generating needs."""

from collections.abc import Iterator
from dataclasses import dataclass

from onnx import NodeProto, TensorProto

from mixq_onnx.graph.walk import drop, is_op
from mixq_onnx.ops import Linear
from mixq_onnx.passes.attention.axes import POINTWISE
from mixq_onnx.passes.attention.expression_writer import ExpressionWriter
from mixq_onnx.passes.attention.expressions import step
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.generation.steps import lengths
from mixq_onnx.passes.rule import NodeRule


@dataclass
class KeepLastToken(NodeRule[list[NodeProto]]):
    ids: str
    mask: str
    logits: str

    kind = "head"

    def find(self) -> Iterator[NodeProto]:
        yield self.editor.flow.producer[self.logits]

    def check(self, last: NodeProto) -> list[NodeProto]:
        """Return the nodes from the last one back to the head."""
        editor, nodes = self.editor, [last]
        while not self._is_layer(node := nodes[-1]):
            varying, constants = self._varying(node), (name for name in node.input if name in editor.constants)
            by_column = all(len(editor.constants.describe(name)[0]) < 2 for name in constants)
            if not (is_op(node, *POINTWISE) and by_column and len(varying) == 1 and varying[0] in editor.flow.producer):
                raise Declined(f"a {node.op_type} stands between it and the logits")
            nodes.append(editor.flow.producer[varying[0]])
        if any(editor.is_needed(name, nodes) for node in nodes[1:] for name in node.output) or last.output[1:]:
            raise Declined("other nodes need its results for every token")
        if not all(editor.shapes.rank(name) == 3 and editor.shapes.width(name) for name in self._varying(nodes[-1])):
            raise Declined("its input is not [batch, tokens, width]")
        return nodes

    def replace(self, last: NodeProto, nodes: list[NodeProto]) -> str:
        editor, head, writer = self.editor, nodes[-1], ExpressionWriter(self.editor)
        # The new tokens are counted on the GPU. A size from the host would need a copy, which no CUDA graph can have.
        ones = step("Cast", step("Equal", self.ids, self.ids), to=TensorProto.INT64)
        real = step("Min", lengths(self.mask), step("ReduceSum", ones, (1,), keepdims=0))
        places = step("Unsqueeze", step("Sub", real, (1,)), (1, 2))
        for number, name in enumerate(head.input):
            if name not in editor.constants:
                columns = step("Expand", places, (1, 1, editor.shapes.width(name) or 1))
                head.input[number] = writer.write(step("GatherElements", name, columns, axis=1), head)
        drop(editor.graph.value_info, {name for node in nodes for name in node.output})
        next(each for each in editor.graph.output if each.name == self.logits).type.tensor_type.shape.dim[
            1
        ].dim_value = 1
        return head.op_type

    def _is_layer(self, node: NodeProto) -> bool:
        if op := Linear.named(node.op_type):
            return bool(op.token_inputs) and not op.dynamic
        return is_op(node, "MatMul") and node.input[1] in self.editor.constants

    def _varying(self, node: NodeProto) -> list[str]:
        return [name for name in node.input if name and name not in self.editor.constants]
