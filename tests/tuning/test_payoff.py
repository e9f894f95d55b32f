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
    assert small.startswith("100% of the quantized weights are in layers of under 4 million weights")
    assert not warnings([2048, 2048])


def test_a_few_small_layers_are_not_worth_a_warning():
    assert not warnings([4096, 64, 64], fuse=False)


@pytest.mark.parametrize(("scheme", "text"), [("w8a16", "weight-only"), ("w4a16", "weight-only"), ("w4a8", "in w4a8")])
def test_a_scheme_that_is_slow_for_some_batches_says_which(scheme, text):
    _, slow = warnings([64], scheme=scheme)
    assert text in slow
