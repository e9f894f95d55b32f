"""The real parser and builder make a plugin layer of every attention node that the pass can write."""

import numpy as np
import pytest
from support.attending import WIDTH, Net, attention_nodes

import mixq_onnx
from mixq_onnx.ops import Attention

pytest.importorskip("tensorrt_rtx")

SHAPES = ["x:1x1x32:2x16x32:4x16x32", "mask:1x1:2x16:4x16"]
QUICKLY = {"architectures": [89], "tune": False}


def every_kind(b):
    """Blocks side by side: packed and separate, without a mask, with padding, and with a learned bias."""
    padding, other = b.bias(b.keys()), b.op("Unsqueeze", b.cast("mask"), b.ints([1, 2]))
    blocks = [b.attention(bias=bias) for bias in (None, padding, other)]
    for before in (None, lambda scores: b.op("Add", scores, padding)):
        q, k, v = (b.split(b.dense("x")) for _ in "qkv")
        blocks.append(b.attend(b.op("Tanh", q), k, v, before))
    return b.finish(b.op("Concat", *blocks, axis=2), shape=["batch", "tokens", 5 * WIDTH])


@pytest.mark.parametrize("precision", ["float", "int8"])
def test_padded_attention(precision):
    model = mixq_onnx.quantize(every_kind(Net(np.float16)), attention=precision, right_padded=True).model
    plain = [op for op in Attention.variants() if op.version == "1"]
    wanted = {op.name for op in plain if op.int8 == (precision == "int8") and op.layout != "varlen"}
    assert {node.op_type for node in attention_nodes(model)} == wanted
    assert mixq_onnx.build(model, shapes=SHAPES, **QUICKLY).plugin_layers == 5


def test_variable_length():
    b = Net(np.float16)
    model = mixq_onnx.quantize(b.finish(b.layer("x", b.bias(b.keys()))), remove_padding=True).model
    assert [node.op_type for node in attention_nodes(model)] == ["MixQAttentionVarlen"]
    assert mixq_onnx.build(model, shapes=SHAPES, **QUICKLY).plugin_layers == 1
