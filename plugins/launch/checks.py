"""A model's MixQ nodes, checked so that no kernel can be led outside its tensors."""

from collections.abc import Mapping

import numpy as np
from onnx import NodeProto, TensorProto

from mixq_onnx.errors import MixQError
from mixq_onnx.graph.model import Model, dtype_of
from mixq_onnx.graph.prepare import is_mixq
from mixq_onnx.graph.walk import all_graphs, all_nodes, attributes
from mixq_onnx.ops import FORMAT_VERSION, NAMESPACE
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.node import Node


def checked_nodes(model: Model) -> list[tuple[NodeProto, Node]]:
    """Of a prepared model."""
    stored = {tensor.name: tensor for graph in all_graphs(model.proto.graph) for tensor in graph.initializer}
    found = [(node, _checked(node, stored, model)) for node in all_nodes(model.proto.graph) if is_mixq(node.op_type)]
    if not found:
        raise MixQError(f"{model.name} has no MixQ nodes; name the output of `mixq quantize`")
    return found


def _checked(proto: NodeProto, stored: Mapping[str, TensorProto], model: Model) -> Node:
    from mixq_onnx.plugins.launch.nodes import NODE_TYPES

    given, kind = attributes(proto), NODE_TYPES.get(proto.op_type)
    if kind is None or given.get("plugin_version") != FORMAT_VERSION.encode():
        raise MixQError(f"{model.name}: '{proto.name}' is a {proto.op_type} of an unknown format; upgrade mixq-onnx")
    op = kind.ops[proto.op_type]
    try:
        if given["plugin_namespace"] != NAMESPACE.encode():
            raise ValueError("its plugin_namespace would make TensorRT pass over the plugin")
        names = dict(zip(op.inputs, proto.input, strict=True))
        tensors = {role: stored[names[role]] for role in getattr(op, "stored", ())}
        options = {name: given[name] for name in ("dtype", *op.options)}
        node = kind.of(proto.op_type, options, {role: tuple(tensor.dims) for role, tensor in tensors.items()})
        if isinstance(node.spec, LayerSpec):
            _check_layer(node.spec, tensors, model)
    except (KeyError, ValueError) as error:
        raise MixQError(f"{model.name} is damaged: '{proto.name}' has a missing or wrong part: {error}") from error
    return node


def _check_layer(spec: LayerSpec, tensors: Mapping[str, TensorProto], model: Model) -> None:
    n, k, own = spec.n, spec.k, spec.dtype
    weight_type = TensorProto.FLOAT8E4M3FN if spec.op.grid.name == "e4m3" else TensorProto.INT8
    expected = {
        "weight": (weight_type, n, (k + 1) // 2 if spec.packs_nibbles else k),
        "scale": (TensorProto.FLOAT, n),
        "bias": (TensorProto.FLOAT, n),
        "outlier_index": (TensorProto.INT32, spec.outliers),
        "outlier_weight": (TensorProto.FLOAT16 if own == TensorProto.FLOAT else own, n, spec.outliers),
        "groups": (TensorProto.INT8, n, -(-k // spec.group_size), 2),
    }
    for role, tensor in tensors.items():
        element_type, *shape = expected.get(role, (own, k))
        if (tensor.data_type, *tensor.dims) != (element_type, *shape):
            raise ValueError(f"its {role} should be {dtype_of(element_type)} {shape}")
    index = model.weights.array(tensors["outlier_index"])
    if np.any((index < 0) | (index >= k)):
        raise ValueError(f"an outlier column is not among its {k} columns")
