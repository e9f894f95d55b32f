"""A merged node's record of the layers that it holds, and its tensors, which are theirs end to end."""

import json
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from mixq_onnx.graph.model import Weights, as_bytes, byte_size
from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.graph.wire import LARGE
from mixq_onnx.support.errors import MixQError

RECORD = "mixq.layers"


class Part(NamedTuple):
    key: str
    n: int


def record_parts(node: NodeProto, parts: Sequence[Part]) -> None:
    """In place of any other metadata, which spoke of one layer."""
    del node.metadata_props[:]
    node.metadata_props.add(key=RECORD, value=json.dumps(parts))


def parts_of(layer: QuantizedNode) -> list[Part]:
    """In the order of the output's columns. A node that isn't merged has one."""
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
    rows = sum(tensor.dims[0] for tensor in tensors)
    return _derived(weights, name, tensors[0], rows, lambda: np.concatenate(list(map(weights.array, tensors))))


def sliced(weights: Weights, name: str, tensor: TensorProto, start: int, stop: int) -> TensorProto:
    return _derived(weights, name, tensor, stop - start, lambda: weights.array(tensor)[start:stop].copy())


def _derived(weights: Weights, name: str, like: TensorProto, rows: int, read: Callable[[], np.ndarray]) -> TensorProto:
    """A large tensor is computed whenever it is read, so no second copy waits in memory or on disk."""
    tensor = TensorProto(name=name, dims=[rows, *like.dims[1:]], data_type=like.data_type)
    weights.defer(tensor, lambda: as_bytes(read()))
    if byte_size(tensor) < LARGE:
        weights.embed(tensor)
    return tensor
