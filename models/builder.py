"""A small writer of ONNX graphs with seeded random weights, for the benchmarks' models."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import ModelProto, ValueInfoProto, helper, numpy_helper

MICROSOFT = "com.microsoft"
"""The domain of ONNX Runtime's own ops."""


class Builder:
    """Each method adds to `model`, and returns the name of the value that it made."""

    def __init__(self, name: str, dtype: DTypeLike = np.float16, opset: int = 18) -> None:
        self.dtype = np.dtype(dtype)
        self.kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        opsets = [helper.make_opsetid("", opset)]
        self.model = ModelProto(ir_version=helper.find_min_ir_version_for(opsets), opset_import=opsets)
        self.graph = self.model.graph
        self.graph.name = name
        self.random = np.random.default_rng(0)

    def normal(self, *shape: int, deviation: float = 1) -> np.ndarray:
        values = self.random.standard_normal(shape, np.float32)
        values *= deviation
        return values.astype(self.dtype)

    def linear(self, name: str, x: str, k: int, n: int, gain: float = 1) -> str:
        weight = self.constant(self.normal(k, n, deviation=gain * k**-0.5), f"{name}.weight")
        return self.op("MatMul", x, weight, name=name)

    def value(self, name: str, shape: Sequence[int | str], kind: int | None = None) -> ValueInfoProto:
        return helper.make_tensor_value_info(name, kind or self.kind, shape)

    def constant(self, value: Any, name: str = "") -> str:
        name = name or f"constant_{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def op(self, op_type: str, *inputs: str, name: str = "", outputs: Sequence[str] = (), **attributes: Any) -> str:
        """Add a node. Unless `outputs` are given, it has one, which is named like the node."""
        name = name or f"{op_type}_{len(self.graph.node)}"
        node = helper.make_node(op_type, inputs, outputs or [name], name, **attributes)
        if node.domain not in {opset.domain for opset in self.model.opset_import}:
            self.model.opset_import.append(helper.make_opsetid(node.domain, 1))
        self.graph.node.append(node)
        return node.output[0]
