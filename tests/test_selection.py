"""What is reported about the layers that are left out."""

import pytest
from support.graphs import Builder, K, N, reasons, samples

import mixq_onnx
from mixq_onnx import MixQError


def test_layers_that_share_a_node_are_each_counted_as_already_quantized(tmp_path):
    b = Builder()
    parts = [b.linear("x", name=name) for name in "qkv"]
    b.linear(b.op("Sum", *parts), N, N, name="last", out="y")
    source, feeds = b.model({"x": [9, K]}, {"y": [9, N]}), samples(9, K)
    first = mixq_onnx.quantize(source, calib=feeds, exclude="last")
    assert (first.fusions.layers, first.fusions.nodes) == (3, 1)
    second = mixq_onnx.quantize(first.model, calib=feeds)
    assert reasons(second) == dict.fromkeys("qkv", "already quantized")
    (native,) = mixq_onnx.export_native(second.model, tmp_path / "native.onnx").files
    for model in (second.model, native):
        with pytest.raises(MixQError, match=r"already quantized: 4\b"):
            mixq_onnx.quantize(model, calib=feeds)
