"""The initializers that a pass adds to a model."""

import hashlib

import numpy as np
from onnx import TensorProto

from mixq_onnx.graph.model import Model, as_bytes
from mixq_onnx.graph.walk import Names
from mixq_onnx.support.scratch import Scratch


class Store:
    """Large arrays wait in `scratch`. Equal arrays are stored once."""

    def __init__(self, model: Model, names: Names, scratch: Scratch) -> None:
        self._weights, self._names, self._scratch = model.weights, names, scratch
        self._known: dict[tuple[object, ...], str] = {}
        self.tensors: list[TensorProto] = []

    def add(self, stem: str, array: np.ndarray) -> str:
        """The name of the initializer that holds `array`."""
        data = as_bytes(array)
        identity = (array.dtype, array.shape, hashlib.sha256(data.data).digest())
        if identity not in self._known:
            self._known[identity] = self._names.fresh(stem)
            array = data.view(array.dtype).reshape(array.shape)
            self.tensors.append(self._weights.tensor(self._known[identity], array, self._scratch.keep))
        return self._known[identity]
