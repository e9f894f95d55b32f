"""This module keeps a merged node's record of its layers, and joins and slices their tensors."""

import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from mixq_onnx.graph.model import Weights
from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.support.errors import MixQError

RECORD = "mixq.layers"


class Part(NamedTuple):
    key: str
    n: int


def record_parts(node: NodeProto, parts: Sequence[Part]) -> None:
    """Record a node's layers in the place of any other metadata, which spoke of one layer."""
    del node.metadata_props[:]
    node.metadata_props.add(key=RECORD, value=json.dumps(parts))


def parts_of(layer: QuantizedNode) -> list[Part]:
    """List a node's layers in the order of the output's columns. A node that isn't merged has one."""
    record = next((entry.value for entry in layer.node.metadata_props if entry.key == RECORD), None)
    if record is None:
        return [Part(layer.key, layer.n)]
    damaged = MixQError(f"{layer.model.name} is damaged: the list of layers in '{layer.key}' doesn't fit its weight")
    try:
        parts = [Part(*part) for part in json.loads(record)]
    except (ValueError, TypeError, RecursionError) as error:
        raise damaged from error
    if any((type(key), type(n)) != (str, int) or n < 1 for key, n in parts) or sum(n for _, n in parts) != layer.n:
        raise damaged
    return parts


def concatenated(weights: Weights, name: str, tensors: Sequence[TensorProto]) -> TensorProto:
    dims = [sum(tensor.dims[0] for tensor in tensors), *tensors[0].dims[1:]]
    return weights.computed(name, dims, tensors[0].data_type, lambda: np.concatenate(list(map(weights.array, tensors))))


def sliced(weights: Weights, name: str, tensor: TensorProto, start: int, stop: int) -> TensorProto:
    dims = [stop - start, *tensor.dims[1:]]
    return weights.computed(name, dims, tensor.data_type, lambda: weights.array(tensor)[start:stop].copy())
