"""This module runs a 16-bit model in fp32, which holds every one of its values exactly."""

from collections.abc import Collection, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, TypeProto, helper, numpy_helper

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model, is_lazy
from mixq_onnx.graph.walk import all_tensors, drop, initializers, model_graphs, model_nodes

_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "output_datatype")


def widen(model: Model, narrow: Collection[int]) -> Model:
    """Return the model with fp32 wherever it had one of the `narrow` element types, inputs and outputs included."""
    model = model.copy()
    for tensor in all_tensors(model.proto):
        if tensor.data_type in narrow and is_lazy(tensor):
            tensor.data_type = TensorProto.FLOAT
        elif tensor.data_type in narrow:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    values = [v for graph in model_graphs(model.proto) for v in (*graph.input, *graph.output, *graph.value_info)]
    values += [value for function in model.proto.functions for value in function.value_info]
    for value in values:
        if (leaf := _leaf(value.type)).elem_type in narrow:
            leaf.elem_type = TensorProto.FLOAT
    for node in model_nodes(model.proto):
        for attribute in node.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i in narrow:
                attribute.i = TensorProto.FLOAT
    return model


def widen_in_graph(model: Model, fed: Sequence[TensorProto]) -> list[TensorProto]:
    """Let the model, in place, cast those of some lazy tensors that were widened from fp16. Return what to feed it.

    A GPU casts them at once, where the host would take longer than to read them.
    """
    tensors = []
    for tensor in fed:
        if (model.weights.stored_type(tensor), tensor.data_type) == (TensorProto.FLOAT16, TensorProto.FLOAT):
            wide, tensor = tensor.name, deepcopy(tensor)
            tensor.name, tensor.data_type = f"{wide}/mixq_as_stored", TensorProto.FLOAT16
            model.proto.graph.node.insert(0, helper.make_node("Cast", [tensor.name], [wide], to=TensorProto.FLOAT))
        tensors.append(tensor)
    return tensors


def widen_interface(model: Model) -> Model:
    """Return a model that takes and gives fp32 where it had bf16, and still computes in bf16."""
    editor = Editor(model)
    b, graph = editor.builder("interface"), editor.graph
    inputs, outputs = (
        [value for value in values if value.type.tensor_type.elem_type == TensorProto.BFLOAT16]
        for values in (editor.model.inputs, graph.output)
    )
    for name in (value.name for value in inputs):
        editor.reroute(name, b("Cast", name, to=TensorProto.BFLOAT16))
    stored = initializers(graph)
    for name in sorted({value.name for value in outputs} - {value.name for value in inputs}):
        if name in stored:
            inner = stored[name].name = editor.names.fresh(name)
        else:
            inner = editor.release(name)
        editor.reroute(name, inner)
        b("Cast", inner, outputs=[name], to=TensorProto.FLOAT)
    drop(graph.value_info, {value.name for value in (*inputs, *outputs)})
    for value in (*inputs, *outputs):
        value.type.tensor_type.elem_type = TensorProto.FLOAT
    editor.insert(graph, b.nodes)
    return editor.settle() if b.nodes else model


def widened(feed: Mapping[str, Any]) -> dict[str, Any]:
    """Return a feed with fp32 for bf16, which neither ONNX Runtime nor Polygraphy takes from NumPy."""
    narrow = [name for name, value in feed.items() if isinstance(value, np.ndarray) and value.dtype.name == "bfloat16"]
    return {**feed, **{name: feed[name].astype(np.float32) for name in narrow}}


def uses_type(proto: ModelProto, element_type: int) -> bool:
    return (
        any(tensor.data_type == element_type for tensor in all_tensors(proto))
        or any(_leaf(value.type).elem_type == element_type for value in proto.graph.input)
        or any(
            a.name in _TYPE_ATTRIBUTES and a.i == element_type for node in model_nodes(proto) for a in node.attribute
        )
    )


def _leaf(kind: TypeProto) -> TypeProto.Tensor:
    if kind.HasField("sequence_type"):
        return _leaf(kind.sequence_type.elem_type)
    if kind.HasField("optional_type"):
        return _leaf(kind.optional_type.elem_type)
    return kind.tensor_type
