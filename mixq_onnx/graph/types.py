"""This module infers what is known of each value's type before the model runs."""

import onnx
from onnx import ModelProto, TypeProto, helper, shape_inference

from mixq_onnx.graph.experts import is_float_experts
from mixq_onnx.graph.model import Model, hollow
from mixq_onnx.graph.walk import all_graphs, all_nodes, is_op
from mixq_onnx.support.errors import MixQError


def inferred(model: Model) -> ModelProto:
    """Return a hollow stand-in for a prepared model, with every type that ONNX can work out."""
    proto = hollow(model.proto)
    for node in all_nodes(proto.graph):
        # ONNX doesn't know ONNX Runtime's RMSNorm, whose result has the type of its scale and the shape of x.
        if is_op(node, "SimplifiedLayerNormalization") and (len(node.input), len(node.output)) == (2, 1):
            node.CopyFrom(helper.make_node("Mul", node.input[::-1], node.output[:]))
        elif is_float_experts(node):
            node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output[:]))
    try:
        return shape_inference.infer_shapes(proto)
    except (shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise MixQError(f"{model.name} is not a valid model: {error}") from error


def value_types(model: Model) -> dict[str, TypeProto]:
    types: dict[str, TypeProto] = {}
    for graph in all_graphs(inferred(model).graph):
        types |= {value.name: value.type for value in (*graph.value_info, *graph.input, *graph.output)}
        types |= {t.name: helper.make_tensor_type_proto(t.data_type, t.dims) for t in graph.initializer}
    return types


def rank(kind: TypeProto | None) -> int | None:
    return len(kind.tensor_type.shape.dim) if kind and kind.tensor_type.HasField("shape") else None


def declared_dims(kind: TypeProto) -> tuple[int | str, ...]:
    """Return the size of each axis, or the name of a dynamic one, which may be empty. Some exporters write -1."""
    dims = kind.tensor_type.shape.dim
    return tuple(dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param for dim in dims)


def static_shape(kind: TypeProto | None) -> tuple[int, ...] | None:
    sizes = tuple(dim for dim in declared_dims(kind) if isinstance(dim, int)) if kind else ()
    return sizes if len(sizes) == rank(kind) else None
