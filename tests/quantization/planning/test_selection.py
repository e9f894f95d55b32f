"""What is reported about the layers that are left out."""

import numpy as np
import pytest
from support.graphs import Builder, K, N, check, info, reasons, samples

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


@pytest.mark.parametrize("on_left", [False, True])
def test_the_product_of_positions_and_frequencies_stays_float(on_left):
    b = Builder()
    positions, frequencies = b.op("Cast", "positions", to=1), np.float32([1e4 ** -np.linspace(0, 1, K // 2)])
    if on_left:
        half = b.op("Transpose", b.op("MatMul", b.constant(frequencies.T), b.op("Transpose", positions), name="angles"))
    else:
        half = b.op("MatMul", positions, b.constant(frequencies), name="angles")
    b.linear(b.op("Mul", "x", b.op("Cos", b.op("Concat", half, half, axis=1))), out="y")
    source = b.model({"x": [9, K], "positions": info("positions", [9, 1], np.int64)}, {"y": [9, N]})
    result = check(source, samples(9, K, positions=np.arange(5000, 5009)[:, None]), dtype="fp16")
    assert "positions into angles" in reasons(result)["angles"]
