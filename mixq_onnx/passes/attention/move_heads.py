"""This pass hands the norm of heads and RoPE from attention to the layer that makes Q, K and V.

On Hopper that layer's product applies them to its results in registers, which saves a launch and a trip through memory.
"""

from collections.abc import Iterator
from dataclasses import replace

from onnx import NodeProto, TensorProto, helper

from mixq_onnx.graph.model import dtype_of
from mixq_onnx.graph.quantized import change_op
from mixq_onnx.graph.walk import assign, attributes, reads
from mixq_onnx.ops import Attention, Linear, Op
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.rule import NodeRule

_RENAMED = {"gamma": "head_gamma", "epsilon": "head_epsilon"}  # A layer may have a norm of its own.


class MoveHeadSteps(NodeRule[Linear]):
    kind = "RoPE"

    def find(self) -> Iterator[NodeProto]:
        return (node for node in self.editor.nodes() if (op := Attention.named(node.op_type)) and op.rope)

    def check(self, node: NodeProto) -> Linear:
        """Return the layer's new op."""
        flow, op = self.editor.flow, Attention.named(node.op_type)
        layer = flow.producer.get(qkv := node.input[0])
        if not layer or not (old := Linear.named(layer.op_type)) or layer.output[0] != qkv:
            raise Declined("Q, K and V don't come straight from one layer")
        assert op
        if self.editor.is_needed(qkv, [node]) or flow.scope[qkv] != flow.scope[node.output[0]]:
            raise Declined("other nodes need Q and K as they are")
        if old.heads or old.counted != (op.layout == "varlen") or attributes(node)["dtype"] == TensorProto.FLOAT:
            raise Declined("the layer's product can't apply it")
        if self._follows_from(node.input[-3 if op.normed else -2 :], layer):
            raise Declined("its tables are computed from the layer's results")
        try:
            return replace(old, heads="normed" if op.normed else "rope")
        except ValueError as error:
            raise Declined(str(error)) from error

    def replace(self, node: NodeProto, new: Linear) -> str:
        layer, op = self.editor.flow.producer[node.input[0]], Attention.named(node.op_type)
        assert op
        inputs, options = dict(zip(op.inputs, node.input, strict=True)), attributes(node)
        own = dict(zip(replace(new, heads=None).inputs, layer.input, strict=True)) | attributes(layer)
        self._change(layer, new, {_RENAMED.get(name, name): x for name, x in (inputs | options).items()} | own)
        self._change(node, replace(op, normed=False, rope=False), inputs | options)
        return new.name

    def _change(self, node: NodeProto, op: Op, given: dict) -> None:
        """Give a node another op, with the inputs and attributes of these names."""
        change_op(node, op)
        settings = op.attributes(given, dtype_of(given["dtype"]))
        assign(node.attribute, [helper.make_attribute(name, value) for name, value in settings.items()])
        self.editor.connect(node, [given[name] for name in op.inputs], node.output[:])

    def _follows_from(self, names: list[str], layer: NodeProto) -> bool:
        seen, waiting = set(names), list(names)
        for name in waiting:
            if node := self.editor.flow.producer.get(name):
                waiting += (earlier := set(reads(node)) - seen)
                seen |= earlier
        return not seen.isdisjoint(layer.output)
