"""This module lists the operators that may compute in bf16. ONNX allows many more than runtimes have kernels for.

The list is fixed, so that a model doesn't depend on the machine that wrote it. ONNX Runtime 1.30's CUDA provider has a
kernel for each, in every opset from BF16_OPSET on in which ONNX allows it bf16.
"""

from onnx import NodeProto

from mixq_onnx.graph.experts import is_float_experts
from mixq_onnx.graph.walk import RESHAPES, is_op
from mixq_onnx.ops.builder import MICROSOFT

BF16_OPSET = 16
"""The first in which Where takes bf16, as the masks of attention need."""

STANDARD = (
    *(*RESHAPES, "Identity", "Transpose", "Expand", "Tile", "Slice", "Split", "Concat", "Where", "Trilu", "Dropout"),
    *("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND", "TensorScatter"),
    *("Cast", "CastLike", "Constant", "ConstantOfShape"),
    *("Add", "Sub", "Mul", "Div", "Neg", "Abs", "Pow", "Sqrt", "Exp", "Min", "Max", "Sum", "ReduceMean", "ReduceSum"),
    *("Erf", "Tanh", "Sigmoid", "Relu", "Gelu", "Softmax", "IsNaN", "MatMul", "Gemm", "Conv"),
    *("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization", "Attention", "RotaryEmbedding"),
)
CONTRIB = (
    *("BiasGelu", "FastGelu", "Gelu", "QuickGelu", "FusedMatMul", "MatMulNBits", "MoE", "RotaryEmbedding"),
    *("GroupQueryAttention", "MultiHeadAttention", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
)


def has_bf16_kernel(node: NodeProto) -> bool:
    return is_op(node, *STANDARD) or is_float_experts(node) or (node.domain == MICROSOFT and node.op_type in CONTRIB)
