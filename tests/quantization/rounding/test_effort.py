"""--effort high."""

import numpy as np
import pytest
from onnx import ValueInfoProto
from support.graphs import Builder, chain, check, error, run, samples

import mixq_onnx
from mixq_onnx.data import load_feeds
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.ops import SCHEMES, Linear
from mixq_onnx.ops.int4 import Int4Grid
from mixq_onnx.passes.linear.find import find_layers
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.passes.linear.replace import replace_layers
from mixq_onnx.quantization.calibration import paired_run
from mixq_onnx.quantization.calibration.paired_run import PairedRun
from mixq_onnx.quantization.planning.allocation import Option, upgrades
from mixq_onnx.quantization.planning.choice import Choice
from mixq_onnx.quantization.planning.recipes import Recipe
from mixq_onnx.quantization.rounding import drift, second_pass
from mixq_onnx.quantization.rounding.drift import drift_correction
from mixq_onnx.quantization.rounding.gptq import Compensation
from mixq_onnx.quantization.rounding.moments import Moments
from mixq_onnx.quantization.rounding.packing import pack_layer
from mixq_onnx.support.scratch import Scratch


def correlated(k, seed, count=4, rows=300):
    """Like real activations: a few strong directions, and columns of very different sizes."""
    fixed, random = np.random.default_rng(0), np.random.default_rng(seed)
    mixing, sizes = fixed.standard_normal((12, k)), np.exp(fixed.standard_normal(k))
    draws = (random.standard_normal((rows, 12)) @ mixing + random.standard_normal((rows, k)) for _ in range(count))
    return [{"x": (x * sizes).astype(np.float32)} for x in draws]


def single(weight):
    b = Builder()
    b.op("MatMul", "x", b.constant(weight), out="y")
    return b.model({"x": ["rows", len(weight)]}, {"y": ["rows", weight.shape[1]]})


def errors(source, calib, unseen, **options):
    """At normal and at high effort."""
    results = [mixq_onnx.quantize(source, calib=calib, effort=effort, **options) for effort in ("normal", "high")]
    return [error(run(source, unseen), run(result.model, unseen)) for result in results]


@pytest.mark.parametrize(
    ("scheme", "share"), [("w8a8", 0.99), ("w8a16", 0.8), ("fp8", 0.97), ("w4a16", 0.7), ("w4a8", 0.7)]
)
def test_it_cuts_the_error_on_unseen_input_at_the_same_size(scheme, share):
    source = single(Builder().values(150, 64))
    normal, high = errors(source, correlated(150, 1), correlated(150, 2), scheme=scheme, outliers=4)
    assert high < share * normal


def test_columns_are_picked_by_their_effect_on_the_output():
    weight, gains = Builder().values(100, 64), np.ones(100, np.float32)
    gains[[1, 2]], weight[[1, 2]] = 3, 0.01
    weight[[7, 8]] *= 50
    feeds = [{"x": feed["x"] * gains} for feed in samples(200, 100)]
    result = mixq_onnx.quantize(single(weight), calib=feeds, scheme="fp8", outliers=2, effort="high")
    (index,) = [tensor for tensor in result.model.graph.initializer if tensor.name.endswith("outlier_index")]
    assert np.frombuffer(index.raw_data, np.int32).tolist() == [7, 8]


def test_a_layer_that_needs_more_outliers_takes_them_from_one_that_needs_none():
    b, gains = Builder(), np.where(np.arange(512) < 80, 1e4, 1).astype(np.float32)
    spiky = b.linear(b.op("Mul", "x", b.constant(gains)), 512, 256)
    b.op("Concat", spiky, b.linear("x", 512, 256), axis=1, out="y")
    source = b.model({"x": ["rows", 512]}, {"y": ["rows", 512]})
    result = check(source, samples(100, 512), layers=2, effort="high", rotate=False)
    assert result.layers[0].outliers >= 80 > 48 > result.layers[1].outliers
    assert result.bits_per_weight <= 10


def test_at_4_bits_the_outliers_go_to_the_layer_that_the_output_depends_on():
    b = Builder()
    faint = b.op("Mul", b.linear(b.op("Neg", "x"), 256, 256), b.constant(np.float32(0.01)))
    b.op("Add", b.linear("x", 256, 256), faint, out="y")
    source = b.model({"x": ["rows", 256]}, {"y": ["rows", 256]})
    result = mixq_onnx.quantize(source, calib=samples(300, 256), scheme="w4a16", effort="high")
    assert [layer.outliers for layer in result.layers] == [0, 16]
    assert round(result.bits_per_weight, 1) == 5.3


def test_compensation_equals_solving_for_the_remaining_weights_after_each_column():
    k, outliers = 300, (5, 17)
    x = correlated(k, 1, count=1, rows=2000)[0]["x"].astype(np.float64)
    weight = np.random.default_rng(3).standard_normal((6, k)) * 20
    units = np.where(np.isin(np.arange(k), outliers), 0, weight).astype(np.float32)
    rounder = Compensation((x.T @ x).astype(np.float32), len(x), Recipe(Choice("w8a16"), outliers))
    _, levels, kept = rounder(units, weight[:, outliers].astype(np.float32))

    moments = x.T @ x
    energy = moments.diagonal() + 0.01 * np.median(moments.diagonal())
    np.fill_diagonal(moments, energy * (1.01 + 0.25 * k / len(x)))
    free = list(range(k))
    for column in (column for column in np.argsort(-energy) if column not in outliers):
        assert np.abs(weight[:, column] - levels[:, column]).max() < 0.501
        free.remove(column)
        shift = np.linalg.solve(moments[np.ix_(free, free)], moments[free, column])
        weight[:, free] += np.outer(weight[:, column] - levels[:, column], shift)
    np.testing.assert_allclose(kept, weight[:, outliers], atol=1e-3)


def test_moments_are_whole_across_blocks():
    rows = samples(30, 1100)[0]["x"]
    moments = Moments(1100)
    moments.add(rows * 1e30)
    unit = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    np.testing.assert_allclose(moments.take()[0], unit.T @ unit, atol=1e-6)


@pytest.mark.parametrize(("k", "size", "outliers"), [(200, 32, (5, 170)), (200, 128, ()), (70, 32, range(32, 64))])
def test_searched_grids_are_valid_and_beat_those_fixed_beforehand(k, size, outliers, monkeypatch):
    x, outliers = samples(4000, k)[0]["x"], tuple(outliers)
    weight = np.random.default_rng(3).standard_normal((300, k), np.float32)
    losses = []
    for searched in (False, True):
        monkeypatch.setattr(Int4Grid, "affine", searched)
        recipe = Recipe(Choice("w4a16", group_size=size), outliers)
        rounder = Compensation(x.T @ x, len(x), recipe)
        packed = Linear("w4a16").pack(weight, None, np.array(outliers, int), np.float32, rounder=rounder)
        losses.append(np.square(x @ weight.T - Linear("w4a16").reference(x, packed)).mean())
    assert losses[1] < 0.98 * losses[0]


def test_the_drift_correction_is_a_share_of_the_least_squares_fit():
    random, k = np.random.default_rng(0), 300
    drifted = correlated(k, 1, count=1, rows=3000)[0]["x"]
    exact = drifted + drifted @ random.normal(0, 0.01, (k, k)).astype(np.float32)
    moments, drift = drifted.T @ drifted, drifted.T @ (exact - drifted)
    damped = moments.astype(np.float64)
    np.fill_diagonal(damped, (moments.diagonal() + 0.01 * np.median(moments.diagonal())) * (1.01 + k / 3000))
    expected = 0.6 * np.linalg.solve(damped, drift)
    np.testing.assert_allclose(drift_correction(moments, drift, 3000), expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("rotate", [False, True])
def test_a_paired_run_gives_each_layer_its_input_in_the_source_and_in_the_rounded_model(rotate):
    source, feeds = prepare(load_model(chain())), samples(20, 64)
    layers = [layer for layer in find_layers(source) if isinstance(layer, Layer)]
    run = PairedRun(source, load_feeds(feeds, source.inputs), layers, folder=None, stage_bytes=1 << 30)
    rounded = []
    for (layer,), seen in run.collect(lambda k: Rows()):
        so_far = replace_layers(source, rounded, Scratch())[0]
        expected = [inputs_of(layer, model, feeds) for model in (source, so_far)]
        np.testing.assert_allclose(np.concatenate(seen), np.hstack(expected), atol=1e-4)
        rounded.append(pack_layer(layer, Recipe(Choice("w4a16", rotate=rotate), (3,), mean=np.ones(64, np.float32))))
        run.add_rounded(rounded[-1])
    assert len(rounded) > 1
    assert np.abs(expected[0] - expected[1]).max() > 0.01


class Rows(list):
    add = list.append


def inputs_of(layer, model, feeds):
    proto = model.to_proto()
    proto.graph.output.append(ValueInfoProto(name=layer.input))
    return np.concatenate([outputs[-1].reshape(-1, layer.k) for outputs in run(proto, feeds)])


def test_later_layers_make_up_for_the_error_of_earlier_ones(monkeypatch):
    b = Builder()
    b.linear(b.linear("x", 64, 256), 256, 64, out="y")  # The wide middle leaves room to tell the error apart.
    source, unseen, found = b.model({"x": ["rows", 64]}, {"y": ["rows", 64]}), samples(300, 64, seed=2), []
    for share in (0, drift._SHARE):
        monkeypatch.setattr(drift, "_SHARE", share)
        result = mixq_onnx.quantize(source, calib=samples(2000, 64), scheme="w4a16", outliers=0, effort="high")
        found.append(error(run(source, unseen), run(result.model, unseen)))
    assert found[1] < 0.9 * found[0]


def test_upgrades_take_the_best_bargain_first_and_skip_bad_ones():
    def menu(*pairs):
        return [Option(Choice(), cost, loss) for cost, loss in pairs]

    menus = [menu((1, 10), (2, 9.9), (3, 4), (4, 5)), menu((2, 1), (1, 5), (1, 7), (12, 0))]
    assert [[option.cost for option in rung] for rung in upgrades(menus)] == [[1, 1], [1, 2], [3, 2], [3, 12]]


def test_a_shared_weight_is_stored_once_even_across_stages(monkeypatch):
    monkeypatch.setattr(second_pass, "_STAGE_BYTES", 1)
    b = Builder()
    shared = b.weight(64, 64)
    b.op("MatMul", b.op("Tanh", b.linear(b.op("MatMul", "x", shared), 64, 64)), shared, out="y")
    source = b.model({"x": ["rows", 64]}, {"y": ["rows", 64]})
    result = check(source, samples(99, 64), samples(9, 64, seed=2), layers=3, effort="high")
    assert sorted(layer.shared for layer in result.layers) == [False, False, True]


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize(("k", "size"), [(1, 1), (40, 0), (40, 1e-25), (40, 1e25)])
def test_dead_columns_and_extreme_inputs_with_fewer_tokens_than_columns(scheme, k, size):
    weight = Builder().values(k, 9)
    weight[1:3], weight[:, 0] = 0, 0
    feeds = [{"x": feed["x"] * np.float32(size) * (np.arange(k) % 5 < 4)} for feed in samples(2, k)]
    check(single(weight), feeds, tolerance=0.15, scheme=scheme, effort="high")


def test_a_rerun_gives_the_same_bytes():
    options = {"calib": samples(200, 64), "effort": "high", "scheme": "w4a8", "dynamic_outliers": True, "dtype": "fp16"}
    assert mixq_onnx.quantize(chain(), **options).model == mixq_onnx.quantize(chain(), **options).model


def test_a_layers_error_is_the_same_when_it_is_found_in_parts(monkeypatch):
    def quantized():
        return mixq_onnx.quantize(chain(3, 160), calib=samples(400, 160), scheme="w4a16", effort="high").model

    whole = quantized()
    monkeypatch.setattr(paired_run, "_WEIGHTS_AT_ONCE", 50 * 160)
    assert quantized() == whole
