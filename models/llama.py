"""This module holds Llama's sizes and the parts of its layers, spelled as PyTorch exports them."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike
from onnx import ModelProto

from mixq_onnx.models.random_model import RandomModel

BRANCH_GAIN = 0.2
"""As in a trained model, one layer changes the residual stream only a little."""
_OUTLIER_COLUMNS, _OUTLIER_SIZE = 6, 20


@dataclass(frozen=True)
class Llama:
    """The defaults are Llama-2-7B's."""

    layers: int = 32
    width: int = 4096
    intermediate: int = 11008
    heads: int = 32
    vocabulary: int = 32000

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def gamma(self) -> np.ndarray:
        """A norm's weight. As in trained models, a few of its columns are far larger than the rest."""
        gain = np.ones(self.width)
        gain[np.random.default_rng(0).choice(self.width, _OUTLIER_COLUMNS, replace=False)] = _OUTLIER_SIZE
        return (gain / np.sqrt(np.mean(gain**2))).astype(np.float16)


def llama_block(
    width: int = Llama.width, intermediate: int = Llama.intermediate, dtype: DTypeLike = np.float16
) -> ModelProto:
    """Return one layer without its attention core, for timing the nodes that quantizing it gives.

    The input `x` gives the output `qkv`, which is [batch, tokens, 3 * width]. The input `context` stands for what
    attention makes of that, and together with `x` gives the output `y`. These three are [batch, tokens, width].
    """
    b = RandomModel("llama_block", dtype)
    first, second = b.random.uniform(0.5, 1.5, (2, width)).astype(dtype)
    normed = rms_norm(b, "x", first)
    b("Concat", *(b.linear(f"{name}_proj", normed, width, width) for name in "qkv"), outputs=["qkv"], axis=-1)
    stream = b("Add", "x", b.linear("o_proj", "context", width, width))
    b("Add", stream, gated_mlp(b, "", rms_norm(b, stream, second), width, intermediate))
    b.graph.input.extend(b.value(name, ["batch", "tokens", width]) for name in ("x", "context"))
    b.graph.output.append(b.value("qkv", ["batch", "tokens", 3 * width]))
    return b.finished(b.value("y", ["batch", "tokens", width])).to_proto()


def gated_mlp(b: RandomModel, prefix: str, x: str, width: int, intermediate: int, gain: float = 1) -> str:
    """Add the feed-forward part, whose result is scaled by `gain`."""
    gate = b.linear(f"{prefix}gate_proj", x, width, intermediate)
    gated = b("Mul", b("Mul", gate, b("Sigmoid", gate)), b.linear(f"{prefix}up_proj", x, width, intermediate))
    return b.linear(f"{prefix}down_proj", gated, intermediate, width, gain)


def rms_norm(b: RandomModel, x: str, gamma: np.ndarray) -> str:
    wide = b.fp32(x)
    root = b("Sqrt", b("Add", b("ReduceMean", b("Pow", wide, np.float32(2)), [-1]), np.float32(1e-5)))
    return b("Mul", gamma, b("Cast", b("Mul", wide, b("Reciprocal", root)), to=b.kind))
