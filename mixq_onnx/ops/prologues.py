"""Norms and activation functions that can run in a layer's quantizing pass."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from mixq_onnx.ops.builder import Builder, Ref
from mixq_onnx.ops.packed import Packed
from mixq_onnx.ops.schema import FORMAT_VERSION, SECOND_VERSION, THIRD_VERSION
from mixq_onnx.ops.vectors import MODULATION, Vectors

CLAMP = ("alpha", "beta", "limit")
"""The attributes of the clamped SwiGLU."""


@dataclass(frozen=True, repr=False)
class Prologue:
    name: str
    reference: Callable[[np.ndarray, Packed], np.ndarray]
    """In float64."""
    body: Callable[[Builder, str], str]
    """In fp32."""
    stored: tuple[str, ...] = ()
    """[K] in the layer's float type."""
    options: tuple[str, ...] = ()
    width: int = 1
    """Columns of x for each column of the layer."""
    version: str = FORMAT_VERSION
    """That of the format with which it came."""
    kernel: str = field(kw_only=True)
    """The name of its norm or activation in plugins/kernels/prologue.cuh."""
    vectors: Vectors | None = field(default=None, kw_only=True)
    """What it reads for each sequence. `reference` finds that input among the stored arrays."""

    @property
    def is_norm(self) -> bool:
        return "epsilon" in self.options

    @property
    def is_gated(self) -> bool:
        return self.width == 2

    def __repr__(self) -> str:
        return f"Prologue({self.name!r})"


def rms_normalized(x: np.ndarray, epsilon: float) -> np.ndarray:
    return x / np.sqrt(np.mean(x * x, -1, keepdims=True) + epsilon)


def rms_normalized_nodes(b: Builder, x: str, attribute: str = "epsilon") -> str:
    """Add the nodes of `rms_normalized` to the function of an op that has its epsilon as this attribute."""
    epsilon = b("Constant", value_float=Ref(attribute, float))
    return b("Div", x, b("Sqrt", b("Add", b.reduce("ReduceMean", b("Mul", x, x), -1), epsilon)))


def _rms_norm(x: np.ndarray, packed: Packed) -> np.ndarray:
    return rms_normalized(x, packed.options["epsilon"]) * packed.arrays["gamma"].astype(np.float64)


def _rms_norm_body(b: Builder, x: str) -> str:
    return b("Mul", rms_normalized_nodes(b, x), b.fp32("gamma"))


def _layer_norm(x: np.ndarray, packed: Packed) -> np.ndarray:
    return _rms_norm(x - x.mean(-1, keepdims=True), packed) + packed.arrays["beta"].astype(np.float64)


def _layer_norm_body(b: Builder, x: str) -> str:
    return b("Add", _rms_norm_body(b, b("Sub", x, b.reduce("ReduceMean", x, -1))), b.fp32("beta"))


def _ada_layer_norm(x: np.ndarray, packed: Packed) -> np.ndarray:
    scale, shift = MODULATION.read(packed.arrays["modulation"], packed.options, x.shape)
    return rms_normalized(x - x.mean(-1, keepdims=True), packed.options["epsilon"]) * (1 + scale) + shift


def _ada_layer_norm_body(b: Builder, x: str) -> str:
    scale, shift = MODULATION.nodes(b)
    normalized = rms_normalized_nodes(b, b("Sub", x, b.reduce("ReduceMean", x, -1)))
    return b("Add", b("Mul", normalized, b("Add", scale, 1.0)), shift)


def _gelu(x: np.ndarray, packed: Packed) -> np.ndarray:
    return x / 2 * (1 + np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2)))


def _gelu_body(b: Builder, x: str) -> str:
    return b("Mul", b("Mul", x, 0.5), b("Add", b("Erf", b("Div", x, math.sqrt(2))), 1.0))


def _gelu_tanh(x: np.ndarray, packed: Packed) -> np.ndarray:
    return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _gelu_tanh_body(b: Builder, x: str) -> str:
    inner = b("Mul", b("Add", x, b("Mul", b("Mul", b("Mul", x, x), x), 0.044715)), math.sqrt(2 / math.pi))
    return b("Mul", b("Mul", x, 0.5), b("Add", b("Tanh", inner), 1.0))


def _silu(x: np.ndarray, packed: Packed) -> np.ndarray:
    return x * (1 + np.tanh(x / 2)) / 2


def _halves(b: Builder, x: str) -> list[str]:
    return b.several(2, "Split", x, axis=-1, **{"num_outputs": 2} if b.opset >= 18 else {})


def _clamped_swiglu(x: np.ndarray, packed: Packed) -> np.ndarray:
    (gate, up), (alpha, beta, limit) = np.split(x, 2, axis=-1), (packed.options[name] for name in CLAMP)
    gate = np.minimum(gate, limit)
    return gate * (1 + np.tanh(alpha * gate / 2)) / 2 * (np.clip(up, -limit, limit) + beta)


def _clamped_swiglu_body(b: Builder, x: str) -> str:
    (gate, up), (alpha, beta, limit) = _halves(b, x), (b("Constant", value_float=Ref(name, float)) for name in CLAMP)
    gate, up = b("Min", gate, limit), b("Clip", up, b("Neg", limit), limit)
    return b("Mul", b("Mul", gate, b("Sigmoid", b("Mul", gate, alpha))), b("Add", up, beta))


def _relu_squared_body(b: Builder, x: str) -> str:
    return b("Mul", b("Relu", x), x)


def _gated(name: str, activation: Prologue, version: str) -> Prologue:
    """Return the prologue whose x holds a gate, and then what the gate's activation multiplies."""

    def reference(x: np.ndarray, packed: Packed) -> np.ndarray:
        gate, up = np.split(x, 2, axis=-1)
        return activation.reference(gate, packed) * up

    def body(b: Builder, x: str) -> str:
        gate, up = _halves(b, x)
        return b("Mul", activation.body(b, gate), up)

    return Prologue(name, reference, body, width=2, version=version, kernel=activation.kernel)


PLAIN = Prologue("", lambda x, packed: x, lambda b, x: x, kernel="PLAIN")
RMS_NORM = Prologue("RmsNorm", _rms_norm, _rms_norm_body, ("gamma",), ("epsilon",), kernel="RMS_NORM")
LAYER_NORM = Prologue("LayerNorm", _layer_norm, _layer_norm_body, ("gamma", "beta"), ("epsilon",), kernel="LAYER_NORM")
ADA_LAYER_NORM = Prologue(
    "AdaLayerNorm",
    _ada_layer_norm,
    _ada_layer_norm_body,
    options=("epsilon",),
    version=THIRD_VERSION,
    kernel="ADA_LAYER_NORM",
    vectors=MODULATION,
)
"""This is adaLN, the norm of diffusion transformers, whose scale and shift differ from sequence to sequence."""
GELU = Prologue("Gelu", _gelu, _gelu_body, kernel="GELU")
GELU_TANH = Prologue("GeluTanh", _gelu_tanh, _gelu_tanh_body, kernel="GELU_TANH")
RELU = Prologue(
    "Relu", lambda x, packed: np.maximum(x, 0), lambda b, x: b("Relu", x), version=SECOND_VERSION, kernel="RELU"
)
SILU = Prologue("Silu", _silu, lambda b, x: b("Mul", x, b("Sigmoid", x)), version=THIRD_VERSION, kernel="SILU")
GATED = {
    SILU: _gated("SwiGlu", SILU, FORMAT_VERSION),
    GELU: _gated("GeGlu", GELU, SECOND_VERSION),
    GELU_TANH: _gated("GeGluTanh", GELU_TANH, SECOND_VERSION),
}
"""The gated form of each activation that has one."""
NORMS = (RMS_NORM, LAYER_NORM)
ACTIVATIONS = (GELU, GELU_TANH, RELU, SILU, *GATED.values())
CLAMPED_SWIGLU = Prologue(
    "ClampedSwiGlu", _clamped_swiglu, _clamped_swiglu_body, (), CLAMP, 2, THIRD_VERSION, kernel="CLAMPED_SILU"
)
"""This is gpt-oss's: g * sigmoid(alpha * g) * (u + beta), where g is at most `limit`, and u within ±`limit`."""
RELU_SQUARED = Prologue(
    "ReluSquared",
    lambda x, packed: np.maximum(x, 0) * x,
    _relu_squared_body,
    version=THIRD_VERSION,
    kernel="RELU_SQUARED",
)
EXPERT_ACTIVATIONS = {each.name: each for each in (*ACTIVATIONS, CLAMPED_SWIGLU, RELU_SQUARED)}
"""What can stand between the two layers of an expert, by name."""
