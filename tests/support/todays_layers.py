"""The linear layers of today's models, and every tactic that they can get."""

from onnx import TensorProto

from mixq_onnx.ops import SCHEMES, Linear
from mixq_onnx.ops.fusion import UNFUSED, Fusion
from mixq_onnx.ops.prologues import ADA_LAYER_NORM, GATED, GELU, GELU_TANH, LAYER_NORM, RMS_NORM, SILU
from mixq_onnx.plugins.launch.cases import fusion_options
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.quantization.planning.schemes import gains_by_rotation

MULTIPROCESSORS = (114, 132)  # An H100 has one or the other.
# The hidden width, that of Q, that of Q, K and V together, and the MLP's.
DECODERS = {
    "qwen3-0.6b": (1024, 2048, 4096, 3072),
    "llama-3.2-1b": (2048, 2048, 3072, 8192),
    "phi-3-mini": (3072, 3072, 9216, 8192),
    "qwen2.5-7b": (3584, 3584, 4608, 18944),
    "llama-3-8b": (4096, 4096, 6144, 14336),
    "gemma-3-27b": (5376, 4096, 8192, 21504),
    "llama-3-70b": (8192, 8192, 10240, 28672),
}
ENCODERS = {
    "minilm": (384, 384, 1152, 1536),
    "bert-base": (768, 768, 2304, 3072),
    "vit-large": (1024, 1024, 3072, 4096),
}
MODELS = DECODERS | ENCODERS
_FLUX_AND_GEMMA = (
    (Fusion(ADA_LAYER_NORM), 9216, 3072),
    (Fusion(GELU_TANH, residual=True, lead=True, gate=True), 3072, 15360),
    (Fusion(RMS_NORM, True, "sum", normed_addend=True), 2304, 768),
)


def block_of(model, scheme):
    """Return the four nodes of one of the model's blocks, as they are after fusion."""
    hidden, queries, merged, inner = MODELS[model]
    if model in DECODERS:
        norm, activation, up = Fusion(RMS_NORM, True, "sum"), Fusion(GATED[SILU]), 2 * inner
    else:
        norm, activation, up = Fusion(LAYER_NORM, True, "transformed"), Fusion(GELU), inner
    layers = (norm, merged, hidden), (UNFUSED, hidden, queries), (norm, up, hidden), (activation, hidden, inner)
    rotated = gains_by_rotation(Linear(scheme))
    return [layer(Linear(scheme, fusion, rotated=rotated), n, k) for fusion, n, k in layers]


def layer(op, n, k, dtype=TensorProto.FLOAT16):
    options = {"epsilon": 1e-5, "spare_slots": 16, "threshold": 6.0}
    given = fusion_options(op.fusion, n, k) | {name: value for name, value in options.items() if name in op.options}
    return LinearNode(LayerSpec(op.name, dtype, n, k, min(k // 256 * 8, 128), **given))


def other_forms():
    """Return layers of the types and ops that the blocks above don't have."""
    return [
        *(layer(op, 3584, 2048, TensorProto.BFLOAT16) for op in map(Linear, SCHEMES)),
        *(layer(Linear(scheme), 768, 768, TensorProto.FLOAT) for scheme in ("w8a8", "w4a16")),
        *(layer(Linear(scheme, counted=True), 4096, 2048) for scheme in ("w8a8", "w4a16")),
        layer(Linear("w8a8", dynamic=True), 4096, 4096),
        *(layer(Linear(scheme, fusion), n, k) for scheme in ("w8a8", "w4a16") for fusion, n, k in _FLUX_AND_GEMMA),
    ]


def tactics_of(node, rows, architectures=(80, 90), multiprocessors=MULTIPROCESSORS):
    """Return every tactic that the tuner or the defaults can choose for this range of rows."""
    options = (node.candidates(rows, arch, count) for arch in architectures for count in multiprocessors)
    return list(dict.fromkeys(tactic for tactics in options for tactic in tactics))
