"""This module reads sparse tensors as the dense ones that they stand for, as ONNX Runtime does on loading."""

import math

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from mixq_onnx.graph.model import Model, byte_size
from mixq_onnx.graph.walk import all_graphs, all_nodes, assign, is_op
from mixq_onnx.graph.wire import LARGE
from mixq_onnx.support.errors import MixQError


def densify(model: Model) -> None:
    """Replace the model's sparse initializers and Constant values, unless an op or an output needs one to be sparse."""
    top = model.proto.graph
    needed = {node.input[0] for node in all_nodes(top) if node.op_type == "SparseToDenseMatMul"}
    needed |= {value.name for value in (*top.input, *top.output) if value.type.HasField("sparse_tensor_type")}
    for graph in all_graphs(top):
        replaced = [sparse for sparse in graph.sparse_initializer if sparse.values.name not in needed]
        graph.initializer.extend([_dense(model, sparse, sparse.values.name) for sparse in replaced])
        assign(graph.sparse_initializer, [s for s in graph.sparse_initializer if s.values.name in needed])
        typed = [v for v in graph.value_info if v.name in needed or not v.type.HasField("sparse_tensor_type")]
        assign(graph.value_info, typed)
    for node in all_nodes(top):
        for attribute in node.attribute:
            if is_op(node, "Constant") and attribute.name == "sparse_value" and node.output[0] not in needed:
                dense = _dense(model, attribute.sparse_tensor, node.output[0])
                attribute.CopyFrom(helper.make_attribute("value", dense))


def _dense(model: Model, sparse: SparseTensorProto, name: str) -> TensorProto:
    """Return the dense form. A large one is filled in whenever it is read."""
    values, shape = model.weights.array(sparse.values), tuple(sparse.dims)
    try:
        places = _places(model.weights.array(sparse.indices), values, shape) if values.size else np.empty(0, int)
    except (ValueError, TypeError) as error:
        raise MixQError(f"{model.name} is damaged: the indices of sparse tensor {name!r} don't fit it") from error

    def filled() -> np.ndarray:
        array = np.full(shape, "" if values.dtype == object else 0, values.dtype)
        array.flat[places] = values
        return array

    tensor = TensorProto(name=name, dims=shape, data_type=sparse.values.data_type)
    if values.dtype == object or byte_size(tensor) < LARGE:
        return numpy_helper.from_array(filled(), name)
    model.weights.defer(tensor, lambda: np.frombuffer(numpy_helper.from_array(filled()).raw_data, np.uint8))
    return tensor


def _places(indices: np.ndarray, values: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return each value's place in the flattened tensor. `indices` holds those places, or a row of coordinates each."""
    if values.ndim != 1 or indices.shape[:1] != values.shape or min(shape, default=0) < 0:
        raise ValueError("there is not one index for each value")
    if indices.ndim == 1:
        return np.ravel_multi_index((indices,), (math.prod(shape),))
    return np.ravel_multi_index(tuple(indices.T), shape)
