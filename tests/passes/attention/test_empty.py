"""A sequence of length 0, or a batch of none, works wherever the source takes it."""

import numpy as np
import pytest
from support.attending import HEADS, SIZE, WIDTH, Net, feed, fused
from support.graphs import run

import mixq_onnx

EMPTY = [feed(np.ones(shape, np.int64)) for shape in ((2, 0), (0, 3), (0, 0))]
ATTENDING = [{"fuse_attention": True}, {"attention": "int8"}, {"right_padded": True}, {"remove_padding": True}]


@pytest.mark.parametrize("layers", [{}, {"calib": [feed(np.ones((2, 9), np.int64))]}], ids=["float", "quantized"])
@pytest.mark.parametrize("options", ATTENDING, ids=str)
@pytest.mark.parametrize("opset", [17, 21])
def test_an_encoder(opset, options, layers):
    b = Net()
    source = b.finish(b.layer("x", b.bias(b.keys())), opset=opset)
    result = mixq_onnx.quantize(source, **options, **layers)
    assert result.attention[0].reason is None
    for model in (source, result.model):
        assert [y.shape for (y,) in run(model, EMPTY)] == [inputs["x"].shape for inputs in EMPTY]


@pytest.mark.parametrize("precision", ["float", "int8"])
@pytest.mark.parametrize(("queries", "keys"), [(0, 3), (3, 0)])
def test_cross_attention(queries, keys, precision):
    b, shape = Net(), ["batch", "targets", WIDTH]
    source = b.finish(b.dense(b.attention("other", b.bias(b.keys()), memory="x")), {"other": shape}, shape=shape)
    inputs = feed(np.ones((2, keys), np.int64), other=(2, queries, WIDTH))
    assert fused(source, [inputs], attention=precision).attention[0].reason is None


def test_heads_that_are_merged_into_the_batch():
    b, shape = Net(), ["rows", "tokens", SIZE]
    scores = b.op("MatMul", "q", b.op("Transpose", "k", perm=[0, 2, 1]))
    rows, *lengths = b.size("q", 0), b.size("q", 1), b.size("k", 1)
    apart = b.op("Reshape", scores, b.vector(2, HEADS, *lengths), allowzero=1)
    scores = b.op("Reshape", b.op("Add", apart, b.bias(b.keys())), b.vector(rows, *lengths), allowzero=1)
    y = b.op("MatMul", b.op("Softmax", scores, axis=-1), "v")
    source = b.finish(y, {name: [2 * HEADS, "tokens", SIZE] for name in "qkv"}, shape=shape)
    feeds = [feed(np.ones((2, n), np.int64), **dict.fromkeys("qkv", (2 * HEADS, n, SIZE))) for n in (0, 3)]
    assert fused(source, feeds).attention[0].reason is None
