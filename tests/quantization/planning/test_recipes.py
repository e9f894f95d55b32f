"""How many outlier columns `auto` keeps."""

import numpy as np
import pytest
from support.graphs import Builder, samples

import mixq_onnx


def quantized(k, large, dtype):
    b = Builder(dtype)
    b.op("Add", b.linear("x", k, 256), b.weight(256), out="y")
    gains = np.where(np.arange(k) < large, 30, 1).astype(dtype)
    feeds = [{"x": feed["x"] * gains} for feed in samples(64, k, dtype=dtype)]
    return mixq_onnx.quantize(b.model({"x": ["rows", k]}, {"y": ["rows", 256]}), calib=feeds)


@pytest.mark.parametrize(
    ("k", "large", "dtype", "columns"),
    [
        (4096, 0, np.float16, 0),
        (4096, 5, np.float16, 16),
        (4096, 40, np.float16, 48),
        (8192, 128, np.float16, 128),
        (768, 90, np.float16, 80),
        (768, 90, np.float32, 80),
        (768, 0, np.float16, 32),
        (64, 5, np.float16, 0),
    ],
)
def test_columns_go_where_they_pay_and_fit_in_ten_bits(k, large, dtype, columns):
    result = quantized(k, large, dtype)
    assert result.layers[0].outliers == columns
    assert result.bits_per_weight <= 10


@pytest.mark.parametrize("k", [1024, 2048])
def test_a_wide_layer_spends_at_most_half_a_bit_on_columns(k):
    assert quantized(k, 70, np.float16).layers[0].outliers == k // 32
