"""Rotating the columns that are not outliers."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.graphs import Builder, error, op_types, run, samples

import mixq_onnx
from mixq_onnx.execution.cpu import open_session
from mixq_onnx.ops.rotation import rotate, signs

K = 200  # three blocks, and eight columns that stay as they are


def layer():
    b = Builder()
    b.linear("x", K, 256, name="fc", out="y")
    return b.model({"x": ["rows", K]}, {"y": ["rows", 256]})


def heavy_tailed(seed):
    """Large values fall in any column, so no choice of outlier columns can catch them."""
    return [{"x": feed["x"] ** 3} for feed in samples(300, K, seed=seed)]


def error_with(calib, unseen, **options):
    return error(run(layer(), unseen), run(mixq_onnx.quantize(layer(), calib=calib, **options).model, unseen))


def test_it_is_its_own_inverse_and_leaves_a_constant_block_flat():
    x = np.random.default_rng(0).standard_normal((3, K))
    np.testing.assert_allclose(rotate(rotate(x)), x, atol=1e-12)
    np.testing.assert_array_equal(rotate(x)[:, 192:], x[:, 192:])
    np.testing.assert_array_equal(np.abs(rotate(signs(K))), 1)


@pytest.mark.parametrize("effort", ["normal", "high"])
def test_it_cuts_the_error_of_scattered_large_values(effort):
    rotated, plain = (error_with(heavy_tailed(1), heavy_tailed(2), effort=effort, rotate=r) for r in (None, False))
    assert rotated < 0.7 * plain


def test_the_mean_input_has_no_error_from_the_weights():
    feeds = [{"x": feed["x"] + 3} for feed in samples(300, K)]
    mean = [{"x": np.concatenate([feed["x"] for feed in feeds]).mean(0, keepdims=True)}]
    assert error_with(feeds, mean, scheme="w4a16", rotate=True) < 1e-4 < error_with(feeds, mean, scheme="w4a16")


def test_compensated_rounding_uses_correlations_with_the_outlier_columns_too():
    mixing = np.random.default_rng(0).standard_normal((12, K), np.float32)
    calib, unseen = ([{"x": feed["x"] @ mixing} for feed in samples(400, 12, seed=seed)] for seed in (1, 2))
    options = {"scheme": "w4a16", "rotate": True, "outliers": 16}
    assert error_with(calib, unseen, effort="high", **options) < error_with(calib, unseen, **options) / 4


@pytest.mark.parametrize(
    ("options", "op_type", "version"),
    [
        ({}, "MixQLinearW8A8Rotated", b"2"),
        ({"rotate": False}, "MixQLinearW8A8", b"1"),
        ({"dynamic_outliers": True}, "MixQLinearW8A8Dynamic", b"1"),
        ({"scheme": "w4a8"}, "MixQLinearW4A8", b"1"),
        ({"scheme": "fp8", "rotate": True}, "MixQLinearFP8Rotated", b"2"),
    ],
)
def test_where_it_is_on(options, op_type, version):
    (node,) = mixq_onnx.quantize(layer(), calib=samples(9, K), **options).model.graph.node
    assert (node.op_type, next(a.s for a in node.attribute if a.name == "plugin_version")) == (op_type, version)


def test_it_is_refused_beside_dynamic_outliers():
    with pytest.raises(mixq_onnx.MixQError, match="--rotate can't go with dynamic outliers"):
        mixq_onnx.quantize(layer(), calib=samples(9, K), rotate=True, dynamic_outliers=True)


def test_a_plan_records_it_and_one_of_version_1_has_none(tmp_path):
    path = Path(tmp_path, "plan.json")
    first = mixq_onnx.quantize(layer(), calib=heavy_tailed(1), save_plan=path)
    assert mixq_onnx.quantize(layer(), calib=heavy_tailed(1), plan=path).model == first.model
    assert "Without data, layer 'fc' got no gains" in mixq_onnx.quantize(layer(), plan=path).notes[0]
    plan = json.loads(path.read_text()) | {"version": 1}
    del plan["layers"]["fc"]["rotate"]
    path.write_text(json.dumps(plan))
    assert op_types(mixq_onnx.quantize(layer(), plan=path).model) == ["MixQLinearW8A8"]


@pytest.mark.parametrize("scheme", ["w8a8", "w8a16", "w4a16"])
def test_the_native_export_gives_the_same_answers(scheme, tmp_path):
    quantized, feeds = mixq_onnx.quantize(layer(), calib=heavy_tailed(1), scheme=scheme, rotate=True), heavy_tailed(2)
    mixq_onnx.export_native(quantized.model, tmp_path / "native.onnx")
    native = open_session(tmp_path / "native.onnx")
    assert error(run(quantized.model, feeds), [native.run(None, feed) for feed in feeds]) < 1e-3


def test_a_column_that_is_huge_in_one_token_is_kept(tmp_path):
    b, x = Builder(), np.random.default_rng(0).standard_normal((2000, 1024), np.float32)
    b.linear("x", 1024, 256, out="y")
    source, counts = b.model({"x": ["rows", 1024]}, {"y": ["rows", 256]}), []
    for x[0, 77] in (1, 3000):
        counts.append(mixq_onnx.quantize(source, calib=[{"x": x}], save_plan=tmp_path / "plan.json").layers[0].outliers)
    (entry,) = json.loads((tmp_path / "plan.json").read_text())["layers"].values()
    assert (counts, 77 in entry["outliers"]) == ([0, 16], True)


def test_a_column_that_the_samples_left_quiet_may_wake():
    quiet = np.where(np.arange(K) % 4, np.float32(1e-3), np.float32(1))
    calib, unseen = [{"x": feed["x"] * quiet} for feed in samples(300, K)], samples(300, K, seed=2)
    assert error_with(calib, unseen) < 2 * error_with(samples(300, K), unseen)


@pytest.mark.parametrize(("channels", "spread", "kept"), [(256, 0.7, 64), (256, 0, 0), (2048, 0.7, 0)])
def test_a_wide_layer_gets_columns_for_a_modest_gain_only_in_a_narrow_model(channels, spread, kept):
    b, sizes = Builder(), np.exp(spread * np.random.default_rng(0).standard_normal(2048, np.float32))
    b.linear("x", 2048, channels, out="y")
    source = b.model({"x": ["rows", 2048]}, {"y": ["rows", channels]})
    calib = [{"x": feed["x"] * sizes} for feed in samples(100, 2048)]
    assert mixq_onnx.quantize(source, calib=calib).layers[0].outliers == kept
