"""A model's MixQ nodes, checked so that no kernel can be led outside its tensors."""

from collections.abc import Mapping

from onnx import NodeProto, TensorProto

from mixq_onnx.graph.model import Model
from mixq_onnx.graph.quantized import quantized_nodes
from mixq_onnx.graph.walk import all_nodes, attributes, initializers
from mixq_onnx.ops import NAMESPACE
from mixq_onnx.ops.builder import is_mixq
from mixq_onnx.plugins.launch.node import Node
from mixq_onnx.plugins.launch.nodes import NODE_TYPES
from mixq_onnx.support.errors import MixQError


def checked_nodes(model: Model) -> list[tuple[NodeProto, Node]]:
    """Return each MixQ node of a prepared model, with what launches its kernels."""
    quantized_nodes(model)  # it refuses stored tensors that don't fit their op
    stored = initializers(model.proto.graph)
    found = [(node, _checked(node, stored, model)) for node in all_nodes(model.proto.graph) if is_mixq(node.op_type)]
    if not found:
        raise MixQError(f"{model.name} has no MixQ nodes; name the output of `mixq quantize`")
    return found


def _checked(proto: NodeProto, stored: Mapping[str, TensorProto], model: Model) -> Node:
    given, kind = attributes(proto), NODE_TYPES.get(proto.op_type)
    if kind is None or given.get("plugin_version") != kind.ops[proto.op_type].version.encode():
        raise MixQError(f"{model.name}: '{proto.name}' is a {proto.op_type} of an unknown format; upgrade mixq-onnx")
    op = kind.ops[proto.op_type]
    try:
        if given["plugin_namespace"] != NAMESPACE.encode():
            raise ValueError("its plugin_namespace would make TensorRT pass over the plugin")
        names = dict(zip(op.inputs, proto.input, strict=True))
        tensors = {role: stored[names[role]] for role in op.stored}
        options = {name: given[name] for name in ("dtype", *op.options)}
        node = kind.of(proto.op_type, options, {role: tuple(tensor.dims) for role, tensor in tensors.items()})
    except (KeyError, ValueError) as error:
        raise MixQError(f"{model.name} is damaged: '{proto.name}' has a missing or wrong part: {error}") from error
    return node
