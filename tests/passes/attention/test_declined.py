"""A block that can't be fused stays as it was, and the reason is given."""

import numpy as np
import pytest
from support.attending import HEADS, SIZE, WIDTH, Net, feed, fused
from support.graphs import op_types

import mixq_onnx


def with_heads(b, size, v_size):
    def projected(columns):
        by_head = b.op("Reshape", b.dense("x", 2 * columns), b.ints([0, 0, 2, columns]))
        return b.op("Transpose", by_head, perm=[0, 2, 1, 3])

    y = b.op("MatMul", b.op("Softmax", b.scores(projected(size), projected(size)), axis=-1), projected(v_size))
    return b.dense(b.op("Reshape", b.op("Transpose", y, perm=[0, 2, 1, 3]), b.ints([0, 0, -1])), k=2 * v_size)


def with_weights_in_the_result(b):
    seen = []
    y = b.attention(after=lambda weights: seen.append(weights) or weights)
    return b.op("Add", y, b.op("ReduceMax", *seen, keepdims=0))


def spelled(b, axis=-1, product=None):
    q, k, v = (b.split(b.dense("x")) for _ in "qkv")
    return b.merge(b.op("MatMul", b.op("Softmax", (product or b.scores)(q, k), axis=axis), v))


def before(op, *others):
    return lambda b: b.attention(before=lambda scores: b.op(op, scores, *(other(b) for other in others)))


DECLINED = {
    "a Relu stands between Q.K and its Softmax": before("Relu"),
    "a Tanh stands between Q.K and its Softmax": lambda b: b.attention(
        before=lambda scores: b.op("Tanh", b.op("Add", scores, b.bias(b.keys())))
    ),
    "a Mul stands between Q.K and its Softmax": before("Mul", lambda b: b.weight(HEADS, 1, 1)),
    "a Div stands between Q.K and its Softmax": before("Div", lambda b: b.scalar(-2)),
    "a Where stands between Q.K and its Softmax": lambda b: b.attention(
        before=lambda scores: b.op("Where", b.keys(), scores, b.scalar(0))
    ),
    "a Mul stands between its Softmax and V": lambda b: b.attention(after=lambda w: b.op("Mul", w, b.cast(b.keys()))),
    "a Where stands between its Softmax and V": lambda b: b.attention(
        after=lambda weights: b.op("Where", b.op("IsNaN", weights), b.scalar(1), weights)
    ),
    "its mask is the same for all keys": before("Add", lambda b: b.weight(HEADS, 1, 1)),
    "its scores or weights are also used elsewhere": with_weights_in_the_result,
    "its Softmax isn't over the last axis": lambda b: spelled(b, axis=2),
    "it multiplies with Einsum": lambda b: spelled(
        b, product=lambda *qk: b.op("Einsum", *qk, equation="bhqd,bhkd->bhqk")
    ),
    "its heads have 260 columns, and the kernels take at most 256": lambda b: with_heads(b, 260, 260),
    "the heads of V differ in size from those of Q": lambda b: with_heads(b, SIZE, 2 * SIZE),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_a_declined_block_stays_beside_a_fused_one(reason):
    b = Net()
    declined = DECLINED[reason](b)
    own = list(b.nodes)
    result = fused(b.finish(b.attention(declined)))
    assert [(block.op_type, block.reason) for block in result.attention] == [
        (None, reason),
        ("MixQAttentionPacked", None),
    ]
    assert all(node in result.model.graph.node for node in own)


def test_a_model_with_nothing_to_fuse_is_refused_with_the_reasons():
    b = Net()
    with pytest.raises(mixq_onnx.MixQError, match=r"has no attention to fuse \(a Relu stands .*: 1\)"):
        mixq_onnx.quantize(b.finish(before("Relu")(b)), fuse_attention=True)


def test_a_softmax_after_a_layer_is_no_attention_and_the_layers_are_still_quantized():
    b = Net()
    source = b.finish(b.dense(b.dense(b.op("Softmax", b.dense("x"), axis=-1))))
    result = mixq_onnx.quantize(source, calib=[feed()], fuse_attention=True)
    assert (result.attention, result.notes[-1]) == ((), "Found no attention block to fuse.")
    assert result.layers


def test_a_fused_model_is_not_fused_again_and_can_be_quantized_later():
    b = Net()
    source = b.finish(b.layer("x", b.bias(b.keys())))
    first = fused(source).model
    with pytest.raises(mixq_onnx.MixQError, match="already fused: 1"):
        mixq_onnx.quantize(first, fuse_attention=True)
    result = fused(first, tolerance=0.03, calib=[feed(seed=2)], quantize_head=True)
    assert [layer.n for layer in result.layers] == [3 * WIDTH, WIDTH, WIDTH, WIDTH]
    assert op_types(result.model).count("MixQAttentionPackedBias") == 1


def test_double_precision():
    b = Net(np.float64)
    with pytest.raises(mixq_onnx.MixQError, match="it computes in float64"):
        mixq_onnx.quantize(b.finish(b.attention()), fuse_attention=True)
