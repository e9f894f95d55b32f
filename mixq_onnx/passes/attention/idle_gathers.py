"""This pass drops a GatherND that takes every element in its order, and with it the dozen nodes that make its indices.

transformers reads a padding mask that way, as mask[arange(B)[:, None, None, None], arange(S)].
"""

from collections.abc import Iterator

from onnx import NodeProto

from mixq_onnx.graph.walk import attributes
from mixq_onnx.passes.attention.indexing import coordinate_axes
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.rule import NodeRule


class DropIdleGathers(NodeRule[list[int]]):
    kind = "GatherND"

    def find(self) -> Iterator[NodeProto]:
        return (node for node in self.editor.nodes("GatherND") if not attributes(node).get("batch_dims"))

    def check(self, gather: NodeProto) -> list[int]:
        """Return the axes of size 1 that it adds."""
        data, result = (self.editor.shapes[name] for name in (gather.input[0], gather.output[0]))
        counted = coordinate_axes(self.editor, gather.input[1]) or []
        kept = [axis for axis in range(len(result.dims)) if axis in counted]
        added = [axis for axis in range(len(result.dims)) if axis not in counted]
        if data.stem or result.stem or kept != counted or tuple(result.dims[axis] for axis in kept) != data.dims:
            raise Declined("the graph doesn't prove that it takes every element in its order")
        if not added or any(result.dims[axis] != 1 for axis in added):
            raise Declined("it does something other than add axes of size 1")
        return added

    def replace(self, gather: NodeProto, added: list[int]) -> str:
        b = self.editor.builder(gather.name or gather.op_type)
        b("Unsqueeze", gather.input[0], added, outputs=gather.output)
        self.editor.replace(gather, b.nodes)
        return "Unsqueeze"
