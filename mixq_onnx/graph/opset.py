"""Raising a model's opset by converting its nodes."""

import onnx
from onnx import ModelProto, helper, version_converter

from mixq_onnx.errors import MixQError
from mixq_onnx.graph.model import Model, is_lazy
from mixq_onnx.graph.prepare import inline_all, make_unique
from mixq_onnx.graph.types import inferred
from mixq_onnx.graph.walk import all_nodes, assign, opset_of, subgraphs


def raise_opset(model: Model, opset: int) -> Model:
    """A prepared model of at least this opset. The caller rebuilds any MixQ functions."""
    current = opset_of(model.proto)
    if current >= opset:
        return model
    model = inline_all(model)  # the converter doesn't look inside functions
    try:
        converted = version_converter.convert_version(inferred(model), opset)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise MixQError(
            f"{model.name}: can't convert opset {current} to {opset}, which the quantized layers need; "
            f"export the model again at opset {opset} or later. {error}"
        ) from error
    _take_nodes(model.proto, converted, opset)
    return model


def _take_nodes(proto: ModelProto, converted: ModelProto, opset: int) -> None:
    """Take over only nodes and small constants, since the converter drops metadata and renames dynamic dimensions."""
    originals = {tuple(node.output): node for node in all_nodes(proto.graph)}
    for node in all_nodes(converted.graph):
        if original := originals.get(tuple(node.output)):
            assign(node.metadata_props, original.metadata_props)
            for inner, before in zip(subgraphs(node), subgraphs(original), strict=False):
                del inner.value_info[:]
                assign(inner.metadata_props, before.metadata_props)
    graph = proto.graph
    assign(graph.node, converted.graph.node)
    assign(graph.initializer, [*filter(is_lazy, graph.initializer), *converted.graph.initializer])
    for entry in proto.opset_import:
        if entry.domain in ("", "ai.onnx"):
            entry.version = opset
    proto.ir_version = max(proto.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    make_unique(graph)
