"""--scheme, --group-size and --dynamic-outliers."""

import numpy as np
import pytest
from onnx import numpy_helper
from support.graphs import Builder, chain, check, error, run, samples
from support.layers import DYNAMIC_OPS

import mixq_onnx
from mixq_onnx.graph.walk import attributes, opset_of
from mixq_onnx.ops import SCHEMES, Linear

TOLERANCE = {"w8a8": 0.015, "w8a16": 0.01, "fp8": 0.05, "w4a16": 0.11, "w4a8": 0.11}


def layer(k=200, n=64, opset=17, dtype=np.float32):
    b = Builder(dtype)
    b.linear("x", k, n, out="y")
    return b.model({"x": ["rows", k]}, {"y": ["rows", n]}, opset)


def spiked(k, columns, gain=30, seed=1):
    gains = np.where(np.isin(np.arange(k), columns), gain, 1).astype(np.float32)
    return [{"x": feed["x"] * gains} for feed in samples(40, k, seed=seed)]


def nodes(result):
    return [node for node in result.model.graph.node if node.op_type.startswith("MixQ")]


def stored(result, node, role):
    (name,) = [name for name, kind in zip(node.input[1:], Linear("w8a8").stored, strict=False) if kind == role]
    return next(numpy_helper.to_array(t) for t in result.model.graph.initializer if t.name == name)


def test_every_scheme_can_be_planned():
    assert SCHEMES.keys() == TOLERANCE.keys()


@pytest.mark.parametrize("dtype", [None, "fp16"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_scheme_keeps_its_outliers_and_raises_the_opset_only_as_far_as_it_needs(scheme, dtype):
    calib, unseen = spiked(200, [3, 77]), spiked(200, [3, 77], seed=2)
    result = check(
        layer(opset=9), calib, unseen, tolerance=TOLERANCE[scheme] / 2, scheme=scheme, outliers=2, dtype=dtype
    )
    (node,) = nodes(result)
    assert (node.op_type.removesuffix("Rotated"), result.layers[0].scheme) == (Linear(scheme).name, scheme)
    assert stored(result, node, "outlier_index").tolist() == [3, 77]
    assert opset_of(result.model) == Linear(scheme).min_opset


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_sound_result_gets_no_warning_and_stays_within_its_bits(scheme):
    result = check(layer(512, 256), spiked(512, range(200), 3), tolerance=TOLERANCE[scheme], scheme=scheme)
    assert not result.warnings
    assert result.layers[0].outliers > 0
    assert result.bits_per_weight <= (5.5 if scheme.startswith("w4") else 10)


@pytest.mark.parametrize(("k", "asked", "size"), [(200, None, 32), (200, 64, 64), (200, 128, 128), (4096, None, 128)])
def test_group_size(k, asked, size):
    result = check(layer(k), samples(9, k), tolerance=0.12, scheme="w4a16", group_size=asked)
    assert attributes(nodes(result)[0])["group_size"] == size


def test_w8a16_needs_no_data():
    result = mixq_onnx.quantize(chain(), scheme="w8a16")
    assert (result.samples, result.notes, {x.outliers for x in result.layers}) == (0, (), {0})
    assert error(run(chain(), samples(9, 64)), run(result.model, samples(9, 64))) < 0.015


def test_without_data_the_columns_with_the_largest_weights_are_kept():
    b = Builder()
    weight = b.values(100, 30)
    weight[[5, 60]] *= 40
    b.op("MatMul", "x", b.constant(weight), out="y")
    result = mixq_onnx.quantize(b.model({"x": ["rows", 100]}, {"y": ["rows", 30]}), scheme="w8a16", outliers=2)
    assert stored(result, nodes(result)[0], "outlier_index").tolist() == [5, 60]
    assert "largest weights" in result.notes[0]


def test_layers_that_read_one_input_store_one_set_of_columns_and_gains():
    b = Builder()
    b.op("Concat", b.linear("x", 200, 8), b.linear("x", 200, 256), axis=1, out="y")
    source = b.model({"x": ["rows", 200]}, {"y": ["rows", 264]})
    first, second = nodes(check(source, spiked(200, range(40)), layers=2, dynamic_outliers=True, fuse=False))
    assert first.input[3:5] == second.input[3:5]
    assert attributes(first) == attributes(second)


@pytest.mark.parametrize("gain", [30, 100])
def test_dynamic_outliers_cut_the_error_of_unseen_columns_threefold(gain):
    source, calib = layer(1024), spiked(1024, [1, 2])
    unseen = spiked(1024, [1, 2, 500, 700], gain, seed=2)
    fixed, dynamic = (
        mixq_onnx.quantize(source, calib=calib, dynamic_outliers=on, rotate=False).model for on in (False, True)
    )
    expected = run(source, unseen)
    assert error(expected, run(fixed, unseen)) > 3 * error(expected, run(dynamic, unseen))


@pytest.mark.parametrize("scheme", [op.scheme for op in DYNAMIC_OPS])
def test_the_threshold_follows_the_size_of_a_layers_input(scheme):
    calib = [{"x": feed["x"] * 1000} for feed in spiked(200, [9])]
    result = check(
        layer(opset=11), calib, tolerance=TOLERANCE[scheme], scheme=scheme, dynamic_outliers=True, outliers=1
    )
    (node,) = nodes(result)
    assert (node.op_type, opset_of(result.model)) == (
        Linear(scheme, dynamic=True).name,
        Linear(scheme, dynamic=True).min_opset,
    )
    assert 2500 < attributes(node)["threshold"] < 5000


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scheme": "int8"}, "--scheme is one of w8a8, w8a16, fp8, w4a16, w4a8, not 'int8'"),
        ({"scheme": "w4a8", "group_size": 48}, "--group-size is one of 32, 64, 128, not 48"),
        ({"group_size": 32}, "--group-size applies only to the 4-bit schemes"),
        ({"scheme": "w4a16", "dynamic_outliers": True}, "w4a16 keeps activations in float"),
        ({"scheme": "fp8", "calib": None}, "pass --calib"),
    ],
)
def test_options_that_make_no_sense(options, message):
    with pytest.raises(mixq_onnx.MixQError, match=message):
        mixq_onnx.quantize(chain(), **{"calib": samples(2, 64)} | options)
