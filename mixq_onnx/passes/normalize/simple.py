"""These functions expand norms, activation functions and products."""

import math

import numpy as np
from onnx import TensorProto

from mixq_onnx.ops.builder import Builder
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.normalize.call import Call, size_of, with_bias


def skip_layer_norm(b: Builder, call: Call) -> list[str]:
    x, skip, gamma, beta, bias = call.inputs(5)
    (epsilon,), total = call.options("epsilon"), b("Add", with_bias(b, x, bias), skip)
    return [b("LayerNormalization", total, gamma, *filter(None, [beta]), epsilon=epsilon), "", "", total]


def skip_rms_norm(b: Builder, call: Call) -> list[str]:
    """The norm stays one op, since ONNX Runtime has a fast kernel for it wherever no layer takes it in."""
    x, skip, gamma, bias = call.inputs(4)
    (epsilon,), total = call.options("epsilon"), b("Add", with_bias(b, x, bias), skip)
    return [b("SimplifiedLayerNormalization", total, gamma, epsilon=epsilon, axis=-1, stash_type=1), "", "", total]


def rms_norm(b: Builder, call: Call) -> list[str]:
    x, gamma = call.inputs(2)
    epsilon, axis, _ = call.options("epsilon", "axis", "stash_type")
    if axis != -1 and axis != call.rank(x) - 1:
        raise Declined("it normalizes over several axes")
    return [normalized(b, call, x, gamma, epsilon)]


def normalized(b: Builder, call: Call, x: str, gamma: str, epsilon: float) -> str:
    """Add an RMSNorm over the last axis, which is computed in fp32."""
    wide = b.fp32(x)
    root = b("Sqrt", b("Add", b.reduce("ReduceMean", b("Mul", wide, wide), -1), float(epsilon)))
    return b("Mul", call.cast_like(b, b("Div", wide, root), gamma), gamma)


def embed_layer_norm(b: Builder, call: Call) -> list[str]:
    ids, segment_ids, words, places, segments, gamma, beta, mask, position_ids = call.inputs(9)
    epsilon, _ = call.options("epsilon", "mask_index_type")
    positions = position_ids or b("Range", 0, size_of(b, ids, 1), 1)
    tokens = with_bias(b, b("Gather", words, ids), segment_ids and b("Gather", segments, segment_ids))
    total = b("Add", tokens, b("Gather", places, positions))
    real = b("Cast", b("Equal", mask, np.int32(1)), to=TensorProto.INT32) if mask else b("Mul", ids, np.int32(0))
    lengths = b("ReduceSum", real, [1], keepdims=0)
    return [b("LayerNormalization", total, gamma, beta, epsilon=epsilon), lengths, total]


def gelu(b: Builder, call: Call) -> list[str]:
    """This serves Gelu, BiasGelu, and FastGelu, which is the form with tanh."""
    given, bias = call.inputs(2)
    call.options()
    x = with_bias(b, given, bias)

    def times(value: str, number: float) -> str:
        return b("Mul", value, call.number(number, given))

    if call.node.op_type == "FastGelu":
        cube = b("Pow", x, call.number(3, given))
        curve = b("Tanh", times(b("Add", x, times(cube, 0.044715)), math.sqrt(2 / math.pi)))
    else:
        curve = b("Erf", b("Div", x, call.number(math.sqrt(2), given)))
    return [b("Mul", times(x, 0.5), b("Add", curve, call.number(1, given)))]


def quick_gelu(b: Builder, call: Call) -> list[str]:
    (x,), (alpha,) = call.inputs(1), call.options("alpha")
    return [b("Mul", x, b("Sigmoid", x if alpha == 1 else b("Mul", x, call.number(alpha, x))))]


def fused_matmul(b: Builder, call: Call) -> list[str]:
    first, second = call.inputs(2)
    alpha, *transposes = call.options("alpha", "transA", "transBatchA", "transB", "transBatchB")

    def operand(value: str, last_two: int, batch: int) -> str:
        if not (last_two or batch) or (axes := call.rank(value)) < 2:
            return value
        order = [*range(1, axes - 1), 0, axes - 1] if batch else [*range(axes)]
        return b("Transpose", value, perm=[*order[:-2], order[-1], order[-2]] if last_two else order)

    product = b("MatMul", operand(first, *transposes[:2]), operand(second, *transposes[2:]))
    return [product if alpha == 1 else b("Mul", product, call.number(alpha, first))]
