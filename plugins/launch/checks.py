"""A model's MixQ nodes, checked so that no kernel can be led outside its tensors."""

from collections.abc import Mapping

from onnx import NodeProto, TensorProto

from mixq_onnx.graph.experts import quantized_mixtures
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.quantized import mixq_nodes, quantized_nodes
from mixq_onnx.graph.walk import attributes, initializers
from mixq_onnx.ops import NAMESPACE, Op
from mixq_onnx.plugins.launch.node import Node
from mixq_onnx.plugins.launch.nodes import node_kind
from mixq_onnx.support.errors import MixQError


def checked_nodes(model: Model) -> list[tuple[NodeProto, Node]]:
    """Return each MixQ node of a prepared model, with what launches its kernels."""
    quantized_nodes(model)  # it refuses stored tensors that don't fit their op
    quantized_mixtures(model)
    stored = initializers(model.proto.graph)
    found = [(node, _checked(node, op, stored, model)) for node, op in mixq_nodes(model)]
    if not found:
        raise MixQError(f"{model.name} has no MixQ nodes; name the output of `mixq quantize`")
    return found


def _checked(proto: NodeProto, op: Op, stored: Mapping[str, TensorProto], model: Model) -> Node:
    given = attributes(proto)
    try:
        if given["plugin_namespace"] != NAMESPACE.encode():
            raise ValueError("its plugin_namespace would make TensorRT pass over the plugin")
        names = dict(zip(op.inputs, proto.input, strict=True))
        tensors = {role: stored[names[role]] for role in op.stored}
        options = {name: given[name] for name in ("dtype", *op.options)}
        node = node_kind(op).of(proto.op_type, options, {role: tuple(tensor.dims) for role, tensor in tensors.items()})
    except (KeyError, ValueError) as error:
        raise MixQError(f"{model.name} is damaged: '{proto.name}' has a missing or wrong part: {error}") from error
    return node
