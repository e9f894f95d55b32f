"""Soft caps and sinks, as Gemma 2 and gpt-oss spell them."""

import numpy as np
import pytest
from support.attending import HEADS, RIGHT_PADDED, Net, feed, fused, only_node

import mixq_onnx


def capped(b, cap=0.8):
    def before(scores):
        return b.op(
            "Add", b.op("Mul", b.op("Tanh", b.op("Div", scores, b.scalar(cap))), b.scalar(cap)), b.bias(b.keys())
        )

    return b.finish(b.attention(before=before))


def with_sinks(b, shape=(1, HEADS, 1, 1), subtracts_peak=True):
    def before(scores):
        column = b.op("Expand", b.weight(*shape), b.vector(b.size("x", 0), HEADS, b.size("x", 1), 1))
        both = b.op("Concat", b.op("Add", scores, b.bias(b.keys())), column, axis=-1)
        return b.op("Sub", both, b.op("ReduceMax", both, axes=[-1])) if subtracts_peak else both

    return b.finish(
        b.attention(before=before, after=lambda w: b.op("Slice", w, b.ints([0]), b.ints([-1]), b.ints([3])))
    )


def test_a_soft_cap():
    kind, options = only_node(fused(capped(Net())))
    assert kind == "PackedBiasCapped"
    assert (options["softcap"], options["scale"]) == pytest.approx((0.8, 8**-0.5))


@pytest.mark.parametrize(("shape", "subtracts_peak"), [((1, HEADS, 1, 1), True), ((HEADS, 1, 1), False), ((1,), True)])
def test_sinks(shape, subtracts_peak):
    assert only_node(fused(with_sinks(Net(), shape, subtracts_peak)))[0] == "PackedBiasSinks"


def test_sinks_that_differ_by_query_are_declined():
    with pytest.raises(mixq_onnx.MixQError, match="one number for each head"):
        fused(with_sinks(Net(), (1, 1, 7, 1)))


@pytest.mark.parametrize(("spell", "kind"), [(capped, "VarlenCapped"), (with_sinks, "VarlenSinks")])
def test_both_lose_their_padding_and_build(spell, kind):
    inputs = feed(RIGHT_PADDED, np.float16)
    result = fused(spell(Net(np.float16)), [inputs], 5e-3, RIGHT_PADDED != 0, remove_padding=True)
    assert only_node(result)[0] == kind
    pytest.importorskip("tensorrt_rtx")
    shapes = ["x:1x1x32:2x16x32:4x16x32", "mask:1x1:2x16:4x16"]
    assert mixq_onnx.build(result.model, shapes=shapes, architectures=[89], tune=False).plugin_layers == 1


def test_int8_attention_declines_them():
    with pytest.raises(mixq_onnx.MixQError, match="neither a soft cap nor sinks"):
        fused(capped(Net()), attention="int8")
