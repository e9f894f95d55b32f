"""Warnings where quantizing saves no time."""

import pytest
from support.graphs import Builder, samples

import mixq_onnx


def warnings(widths, **options):
    """Of layers that all read one input of 1,024 columns."""
    b = Builder()
    b.op("Concat", *(b.linear("x", 1024, n) for n in widths), axis=1, out="y")
    source = b.model({"x": ["rows", 1024]}, {"y": ["rows", sum(widths)]})
    return mixq_onnx.quantize(source, calib=samples(2, 1024, count=1), **options).speed_warnings


def test_small_layers_pay_once_they_are_merged():
    (small,) = warnings([2048, 2048], fuse=False)
    assert small.startswith("100% of the quantized weights are in small layers with no norm or activation")
    assert not warnings([2048, 2048])


def test_a_few_small_layers_are_not_worth_a_warning():
    assert not warnings([4096, 64, 64], fuse=False)


@pytest.mark.parametrize(("scheme", "slow"), [("w8a16", True), ("w4a16", True), ("w4a8", False)])
def test_only_a_weight_only_scheme_is_slow_for_large_batches(scheme, slow):
    assert any("weight-only" in warning for warning in warnings([64], scheme=scheme)) == slow


def test_a_small_layer_that_takes_in_its_norm_pays():
    b = Builder()
    b.linear(b.norm("x", 64, 17, centred=True), 64, 64, out="y")
    source = b.model({"x": ["rows", 64]}, {"y": ["rows", 64]})
    assert not mixq_onnx.quantize(source, calib=samples(2, 64)).speed_warnings
