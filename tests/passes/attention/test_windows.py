"""Masks that depend on distance: windows, a triangle that hides keys by a finite number, and a position bias."""

import numpy as np
import pytest
from support.attending import HEADS, MASK, RIGHT_PADDED, WIDTH, Net, bias_shape, feed, fused, only_node
from support.graphs import info

from mixq_onnx import MixQError


def ahead(b):
    """Return key - query as [tokens, tokens]."""
    keys = b.op("Unsqueeze", b.count(b.size("x", 1)), b.ints([0]))
    return b.op("Sub", keys, b.op("Transpose", keys, perm=[1, 0]))


def trilu(b, upper, diagonal):
    ones = b.op("Expand", b.scalar(1), b.vector(b.size("x", 1), b.size("x", 1)))
    return b.cast(b.op("Trilu", ones, b.ints(diagonal), upper=upper), bool)


WINDOWS = {
    "local": (lambda b: b.op("LessOrEqual", b.op("Abs", ahead(b)), b.ints(2)), 2, 2),
    "not far": (lambda b: b.op("Not", b.op("GreaterOrEqual", b.op("Abs", ahead(b)), b.ints(2))), 1, 1),
    "off centre": (lambda b: b.op("Less", b.op("Abs", b.op("Add", ahead(b), b.ints(1))), b.ints(3)), 3, 1),
    "sliding": (lambda b: b.op("And", b.triangle(), b.triangle("Greater", -3)), 2, 0),
    "triangles": (lambda b: b.op("And", trilu(b, 1, -1), trilu(b, 0, 3)), 1, 3),
    "looks ahead": (lambda b: b.triangle("LessOrEqual", 2), -1, 2),
}


def window_in(result):
    name, options = only_node(result)
    return name, options["left"], options["right"]


@pytest.mark.parametrize("fill", [None, -1e4])
@pytest.mark.parametrize("window", WINDOWS)
def test_a_window_with_any_padding_gives_the_same_at_every_position(window, fill):
    b, (inside, left, right) = Net(), WINDOWS[window]
    source = b.finish(b.attention(bias=b.bias(b.op("And", inside(b), b.keys()), fill)))
    result = fused(source, tolerance=1e-3 if fill else 1e-5)
    assert window_in(result) == ("PackedBiasWindowed", left, right)
    assert bias_shape(result, feed()) == (len(MASK), 1, 1, MASK.shape[1])


@pytest.mark.parametrize("window", WINDOWS)
def test_a_window_alone_needs_no_bias(window):
    b, (inside, left, right) = Net(), WINDOWS[window]
    assert window_in(fused(b.finish(b.attention(bias=b.bias(inside(b)))))) == ("PackedWindowed", left, right)


def test_a_causal_mask_with_padding_needs_no_promise():
    b = Net()
    source = b.finish(b.attention(bias=b.bias(b.op("And", b.triangle(), b.keys()))))
    assert window_in(fused(source)) == ("PackedBiasWindowed", -1, 0)


def test_a_stored_window_for_a_fixed_length():
    b, distances = Net(), np.arange(7) - np.arange(7)[:, None]
    y = b.attention(bias=b.bias(b.constant((distances >= -3) & (distances <= 1))))
    shape = ["batch", 7, WIDTH]
    source = b.finish(y, {"x": shape, "mask": info("mask", shape[:2], np.int64)}, shape=shape)
    assert window_in(fused(source)) == ("PackedWindowed", 3, 1)


def local(b):
    return WINDOWS["local"][0](b)


NO_WINDOWS = {
    "only far keys": lambda b: b.bias(b.op("Not", local(b))),
    "a gap": lambda b: b.bias(b.op("Or", local(b), b.triangle("Less", -4))),
    "a slight bias outside": lambda b: b.bias(local(b), -5),
    "a ramp inside": lambda b: b.op("Where", local(b), b.cast(ahead(b)), b.scalar(b.lowest)),
    "padding hidden twice": lambda b: b.op("Add", b.bias(local(b), -1e4), b.bias(b.keys(), -1e4)),
    "a sum of positions": lambda b: b.bias(b.op("Less", b.op("Add", ahead(b), b.count(b.size("x", 1))), b.ints(4))),
}


@pytest.mark.parametrize("mask", NO_WINDOWS)
def test_anything_else_stays_a_whole_bias(mask):
    b = Net()
    assert only_node(fused(b.finish(b.attention(bias=NO_WINDOWS[mask](b))), tolerance=1e-3))[0] == "PackedBias"


def test_a_window_keeps_its_bias_unless_padding_is_on_the_right():
    b = Net()
    source = b.finish(b.layer("x", b.bias(b.op("And", local(b), b.keys()))))
    assert window_in(fused(source, where=MASK != 0, remove_padding=True)) == ("VarlenBiasWindowed", 2, 2)
    result = fused(source, [feed(RIGHT_PADDED)], where=RIGHT_PADDED != 0, remove_padding=True, right_padded=True)
    assert window_in(result) == ("VarlenWindowed", 2, 2)


def by_distance(b):
    """Return a learned bias [1, HEADS, tokens, tokens]."""
    looked_up = b.op("Gather", b.weight(13, HEADS), b.op("Add", ahead(b), b.ints(6)))
    return b.op("Unsqueeze", b.op("Transpose", looked_up, perm=[2, 0, 1]), b.ints([0]))


def test_sequences_without_padding_share_a_position_bias():
    b = Net()
    source = b.finish(b.layer("x", b.op("Add", by_distance(b), b.bias(b.keys()))))
    assert bias_shape(fused(source, where=MASK != 0, remove_padding=True), feed()) == (len(MASK), HEADS, 7, 7)
    assert only_node(fused(source, [feed(RIGHT_PADDED)], right_padded=True))[0] == "PackedBias"
    result = fused(source, [feed(RIGHT_PADDED)], where=RIGHT_PADDED != 0, remove_padding=True, right_padded=True)
    assert only_node(result)[0] == "VarlenBias"
    assert bias_shape(result, feed(RIGHT_PADDED)) == (1, HEADS, 7, 7)


def test_padding_stays_if_the_shared_bias_could_outweigh_it():
    b = Net()
    bias = b.op("Add", b.op("Mul", by_distance(b), b.scalar(1e5)), b.bias(b.keys(), -1e4))
    with pytest.raises(MixQError, match="applies to no block"):
        fused(b.finish(b.layer("x", bias)), remove_padding=True, right_padded=True)
