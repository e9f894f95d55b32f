"""One decoder layer of Llama without its attention core, for timing the nodes that quantizing it gives."""

import numpy as np
from numpy.typing import DTypeLike
from onnx import ModelProto, TensorProto

from mixq_onnx.models.builder import Builder

_EPSILON = 1e-5


def llama_block(hidden: int = 4096, intermediate: int = 11008, dtype: DTypeLike = np.float16) -> ModelProto:
    """A float model with seeded random weights, spelled as PyTorch exports it. The defaults are Llama-2-7B's.

    The input `x` gives the output `qkv`, which is [batch, tokens, 3 * hidden]. The input `context` stands for what
    attention makes of that, and together with `x` gives the output `y`. These three are [batch, tokens, hidden].
    """
    b = Builder("llama_block", dtype)
    normed = _norm(b, "x", hidden)
    b.op("Concat", *(b.linear(f"{name}_proj", normed, hidden, hidden) for name in "qkv"), outputs=["qkv"], axis=-1)
    stream = b.op("Add", "x", b.linear("o_proj", "context", hidden, hidden))
    b.op("Add", stream, gated_mlp(b, _norm(b, stream, hidden), hidden, intermediate), outputs=["y"])
    b.graph.input.extend(b.value(name, ["batch", "tokens", hidden]) for name in ("x", "context"))
    b.graph.output.extend(b.value(name, ["batch", "tokens", n]) for name, n in (("y", hidden), ("qkv", 3 * hidden)))
    return b.model


def gated_mlp(b: Builder, x: str, hidden: int, intermediate: int, gain: float = 1) -> str:
    """Add Llama's feed-forward part, whose result is scaled by `gain`."""
    gate = b.linear("gate_proj", x, hidden, intermediate)
    silu = b.op("Mul", gate, b.op("Sigmoid", gate))
    gated = b.op("Mul", silu, b.linear("up_proj", x, hidden, intermediate))
    return b.linear("down_proj", gated, intermediate, hidden, gain)


def _norm(b: Builder, x: str, width: int) -> str:
    wide = b.op("Cast", x, to=TensorProto.FLOAT)
    mean = b.op("ReduceMean", b.op("Pow", wide, b.constant(np.float32(2))), b.constant([-1]))
    root = b.op("Sqrt", b.op("Add", mean, b.constant(np.float32(_EPSILON))))
    normal = b.op("Cast", b.op("Mul", wide, b.op("Reciprocal", root)), to=b.kind)
    return b.op("Mul", b.constant(b.random.uniform(0.5, 1.5, width).astype(b.dtype)), normal)
