"""This module builds ONNX models with seeded random weights, for the benchmarks."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import GraphProto, ModelProto, ValueInfoProto, helper, numpy_helper

from mixq_onnx.graph.model import Model, Weights
from mixq_onnx.graph.walk import import_domain
from mixq_onnx.ops.builder import Builder


class RandomModel(Builder):
    """This builder stores its constants as initializers. A weight is drawn whenever it is read, so none is held."""

    def __init__(self, name: str, dtype: DTypeLike = np.float16, opset: int = 18) -> None:
        super().__init__(opset)
        self.dtype, self.graph, self._weights = np.dtype(dtype), GraphProto(name=name), Weights()
        self.kind, self.random = helper.np_dtype_to_tensor_dtype(self.dtype), np.random.default_rng(0)

    def constant(self, value: Any) -> str:
        array = np.asarray(value, self.dtype if isinstance(value, float) else None)
        self.graph.initializer.append(numpy_helper.from_array(array, self._names.fresh("constant")))
        return self.graph.initializer[-1].name

    def weight(self, name: str, dims: tuple[int, int], deviation: float) -> str:
        draw = partial(normal, len(self.graph.initializer), dims, deviation, self.dtype)
        self.graph.initializer.append(self._weights.computed(name, dims, self.kind, draw))
        return name

    def linear(self, name: str, x: str, k: int, n: int, gain: float = 1) -> str:
        return self("MatMul", x, self.weight(f"{name}.weight", (k, n), gain * k**-0.5), name=name)

    def value(self, name: str, shape: Sequence[int | str], kind: int | None = None) -> ValueInfoProto:
        return helper.make_tensor_value_info(name, kind or self.kind, shape)

    def finished(self, last: ValueInfoProto) -> Model:
        """Return the model. Its last node gives the first output, which `last` describes."""
        self.nodes[-1].output[0] = last.name
        self.graph.node.extend(self.nodes)
        self.graph.output.insert(0, last)
        opsets = [helper.make_opsetid("", self.opset)]
        proto = ModelProto(ir_version=helper.find_min_ir_version_for(opsets), opset_import=opsets, graph=self.graph)
        for node in self.nodes:
            import_domain(proto, node.domain)
        return Model(proto, self._weights, "the generated model")


def normal(seed: int, dims: Sequence[int], deviation: float = 1, dtype: DTypeLike = np.float16) -> np.ndarray:
    """Return normal values. Picking them from a pool is several times faster than drawing each one."""
    random = np.random.default_rng(seed)
    pool = random.normal(0, deviation, 1 << 16).astype(dtype)
    return pool[random.integers(len(pool), size=dims, dtype=np.uint16)]
