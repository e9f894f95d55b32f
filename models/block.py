"""One decoder layer of Llama without its attention core, for timing the nodes that quantizing it gives."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike
from onnx import ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

_EPSILON = 1e-5


def llama_block(hidden: int = 4096, intermediate: int = 11008, dtype: DTypeLike = np.float16) -> ModelProto:
    """A float model with seeded random weights, spelled as PyTorch exports it. The defaults are Llama-2-7B's.

    The input `x` gives the output `qkv`, which is [batch, tokens, 3 * hidden]. The input `context` stands for what
    attention makes of that, and together with `x` gives the output `y`. These three are [batch, tokens, hidden].
    """
    b = _Builder(np.dtype(dtype))
    normed = b.norm("x", hidden)
    b.op("Concat", *(b.linear(f"{name}_proj", normed, hidden, hidden) for name in "qkv"), output="qkv", axis=-1)
    stream = b.op("Add", "x", b.linear("o_proj", "context", hidden, hidden))
    normed = b.norm(stream, hidden)
    gate = b.linear("gate_proj", normed, hidden, intermediate)
    silu = b.op("Mul", gate, b.op("Sigmoid", gate))
    gated = b.op("Mul", silu, b.linear("up_proj", normed, hidden, intermediate))
    b.op("Add", stream, b.linear("down_proj", gated, intermediate, hidden), output="y")
    b.graph.input.extend([b.value("x", hidden), b.value("context", hidden)])
    b.graph.output.extend([b.value("y", hidden), b.value("qkv", 3 * hidden)])
    return b.model


class _Builder:
    def __init__(self, dtype: np.dtype) -> None:
        self.dtype, self.kind = dtype, helper.np_dtype_to_tensor_dtype(dtype)
        self.model = ModelProto(ir_version=8, opset_import=[helper.make_opsetid("", 18)])
        self.graph = self.model.graph
        self.graph.name = "llama_block"
        self._random = np.random.default_rng(0)

    def norm(self, x: str, width: int) -> str:
        wide = self.op("Cast", x, to=TensorProto.FLOAT)
        mean = self.op("ReduceMean", self.op("Pow", wide, self.constant(np.float32(2))), self.constant([-1]))
        root = self.op("Sqrt", self.op("Add", mean, self.constant(np.float32(_EPSILON))))
        normal = self.op("Cast", self.op("Mul", wide, self.op("Reciprocal", root)), to=self.kind)
        return self.op("Mul", self.constant(self._random.uniform(0.5, 1.5, width).astype(self.dtype)), normal)

    def linear(self, name: str, x: str, k: int, n: int) -> str:
        weight = self._random.standard_normal((k, n), np.float32)
        weight *= k**-0.5
        return self.op("MatMul", x, self.constant(weight.astype(self.dtype), f"{name}.weight"), name=name)

    def value(self, name: str, width: int) -> ValueInfoProto:
        return helper.make_tensor_value_info(name, self.kind, ["batch", "tokens", width])

    def constant(self, value: Any, name: str = "") -> str:
        name = name or f"constant_{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def op(self, op_type: str, *inputs: str, name: str = "", output: str = "", **attributes: Any) -> str:
        name = name or f"{op_type}_{len(self.graph.node)}"
        self.graph.node.append(helper.make_node(op_type, inputs, [output or name], name, **attributes))
        return output or name
