"""Odd sizes, and values at the edges of each float type."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper
from support.graphs import Builder, K, N, check, error, run, samples

import mixq_onnx
from mixq_onnx import MixQError


def layer(weight):
    b = Builder(weight.dtype)
    b.op("MatMul", "x", b.constant(weight), out="y", name="fc")
    return b.model({"x": ["batch", "rows", len(weight)]}, {"y": ["batch", "rows", weight.shape[1]]})


def scaled(feeds, gain):
    return [{"x": (feed["x"].astype(np.float64) * gain).astype(feed["x"].dtype)} for feed in feeds]


@pytest.mark.parametrize("outliers", ["auto", 0, 5, 1000])
@pytest.mark.parametrize(("k", "n"), [(1, 1), (2, 300), (17, 3), (129, 1), (333, 77)])
def test_sizes_that_fit_no_tile(k, n, outliers):
    result = check(layer(Builder().values(k, n)), samples(2, 7, k), outliers=outliers)
    assert outliers == "auto" or result.layers[0].outliers == min(outliers, k - 1)
    assert bool(result.notes) == (outliers != "auto" and outliers >= k)


@pytest.mark.parametrize(("dtype", "tiny"), [(np.float32, 1e-44), (np.float32, 1e-30), (np.float16, 1e-7)])
def test_zero_and_vanishing_channels_and_tokens(dtype, tiny):
    weight = Builder(dtype).values(K, N)
    weight[:, 0], weight[3], weight[:, 1], weight[4] = 0, 0, tiny, tiny
    feeds = samples(1, 6, K, dtype=dtype)
    for feed in feeds:
        feed["x"][0, 0], feed["x"][0, 1], feed["x"][..., 7], feed["x"][..., 8] = 0, tiny, 0, tiny
    result = check(layer(weight), feeds, [*feeds, *scaled(feeds, 0)], outliers=4)
    scales = [t for t in result.model.graph.initializer if "scale" in t.name]
    assert [t.data_type for t in scales] == [TensorProto.FLOAT]
    values = numpy_helper.to_array(scales[0])
    assert (np.isfinite(values) & (values > 0)).all()


def test_all_zero_weights_and_samples():
    result = check(layer(np.zeros((K, N), np.float32)), scaled(samples(1, 6, K), 0), samples(1, 6, K))
    assert result.layers[0].scheme == "w8a8"
    assert not result.warnings


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_empty_tensors_among_the_samples_and_at_run_time(shape):
    feeds = samples(*shape, K, count=1) + samples(2, 5, K)
    assert check(layer(Builder().values(K, N)), feeds, outliers=4).layers[0].scheme == "w8a8"


@pytest.mark.parametrize(
    ("dtype", "gain", "weight_gain"),
    [
        (np.float16, 15000, 0.05),
        (np.float16, 0.0002, 10),
        (np.float32, 10000000.0, 1),
        (np.float32, 1e30, 1),
        (np.float32, 1e-25, 1),
        (np.float32, 1, 1e-25),
        (np.float32, 1, 1e25),
    ],
)
def test_large_and_tiny_values(dtype, gain, weight_gain):
    source = layer((Builder().values(K, N) * weight_gain).astype(dtype))
    result = check(source, scaled(samples(2, 5, K, dtype=dtype), gain), outliers=4)
    assert not result.warnings


@pytest.mark.parametrize("gain", [1e-25, 1, 1e30])
def test_outlier_columns_are_found_at_any_scale_and_cut_the_error(gain):
    source, gains = layer(Builder().values(512, 64)), np.ones(512)
    gains[[5, 99, 300]] = 200
    calib, unseen = (scaled(samples(1, 20, 512, seed=seed), gains * gain) for seed in (1, 2))
    results = [mixq_onnx.quantize(source, calib=calib, **options) for options in ({"outliers": 0, "rotate": False}, {})]
    plain, mixed = (error(run(source, unseen), run(result.model, unseen)) for result in results)
    assert mixed < plain / 10
    assert results[1].bits_per_weight <= 10


def test_tokens_that_the_source_turns_into_nan_are_left_out_with_a_note():
    b = Builder()
    b.linear(b.op("Div", "x", b.op("ReduceMax", "x", axes=[1])), out="y")
    feeds = samples(6, K)
    feeds[0]["x"][2] = 0
    result = check(b.model({"x": ["rows", K]}, {"y": ["rows", N]}), feeds, feeds[1:], outliers=2)
    assert "NaN or infinity" in result.notes[0]
    assert "NaN in the source" in result.warnings[0]


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_is_named(value):
    weight = Builder().values(K, N)
    weight[3, 4] = value
    with pytest.raises(MixQError, match="layer 'fc' holds NaN or infinity"):
        mixq_onnx.quantize(layer(weight), calib=samples(1, 6, K))
