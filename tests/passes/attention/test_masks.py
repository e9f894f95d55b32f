"""Masks, with left padding, holes and rows that see no key. Nothing is assumed that the graph doesn't prove."""

import numpy as np
import pytest
from support.attending import (
    HEADS,
    MASK,
    RIGHT_PADDED,
    SIZE,
    WIDTH,
    Net,
    attention_nodes,
    bias_shape,
    feed,
    fused,
    only_node,
)
from support.graphs import info, run


def inverted(b, mask):
    return b.op("Sub", b.scalar(1), b.cast(mask))


def wide(b):
    return b.op("Unsqueeze", "mask", b.ints([1, 2]))


def square(b, value):
    return b.op("Expand", value, b.vector(b.size("x", 0), 1, b.size("x", 1), b.size("x", 1)))


def filled(b):
    """transformers' _prepare_4d_attention_mask"""
    padding = inverted(b, square(b, wide(b)))
    return b.op("Where", b.cast(padding, bool), b.scalar(b.lowest), padding)


PADDING = {
    "times -10000": lambda b, s: b.op("Add", s, b.op("Mul", inverted(b, wide(b)), b.scalar(-1e4))),
    "times the lowest": lambda b, s: b.op("Add", b.op("Mul", inverted(b, wide(b)), b.scalar(b.lowest)), s),
    "subtracted": lambda b, s: b.op("Sub", s, b.op("Mul", inverted(b, wide(b)), b.scalar(1e9))),
    "expanded": lambda b, s: b.op("Add", s, b.bias(square(b, b.keys()))),
    "expanded and filled": lambda b, s: b.op("Add", s, filled(b)),
    "-inf": lambda b, s: b.op("Add", s, b.bias(b.keys(), -np.inf)),
    "clamped": lambda b, s: b.op("Max", b.op("Add", s, b.bias(b.keys(), -np.inf)), b.scalar(b.lowest)),
    "kept by Where": lambda b, s: b.op("Where", b.keys(), s, b.scalar(-1e4)),
    "filled by Where": lambda b, s: b.op(
        "Where", b.op("Expand", b.op("Equal", wide(b), b.ints(0)), b.op("Shape", s)), b.scalar(-np.inf), s
    ),
    "flags of padding": lambda b, s: b.op(
        "Where", b.op("Unsqueeze", b.op("Equal", "mask", b.ints(0)), b.ints([1, 2])), b.scalar(b.lowest), s
    ),
}


def masked_by(spelling):
    b = Net()
    return b.finish(b.attention(before=lambda scores: PADDING[spelling](b, scores), after=b.guard))


@pytest.mark.parametrize("spelling", PADDING)
def test_padding_anywhere_gives_a_bias_of_one_row(spelling):
    result = fused(masked_by(spelling), tolerance=1e-4)
    assert only_node(result)[0] == "PackedBias"
    assert bias_shape(result, feed()) == (6, 1, 1, 7)


@pytest.mark.parametrize("spelling", PADDING)
def test_right_padding_on_the_users_word_gives_lengths(spelling):
    assert only_node(fused(masked_by(spelling), [feed(RIGHT_PADDED)], right_padded=True))[0] == "PackedLengths"


def test_a_row_that_is_nan_in_the_source_becomes_zero():
    b = Net()
    source = b.finish(b.attention(bias=b.bias(b.keys(), -np.inf)))
    result = fused(source, where=slice(5))
    assert np.isnan(run(source, [feed()])[0][0][5]).all()
    assert not run(result.model, [feed()])[0][0][5].any()


def ones(b):
    return b.op("Expand", b.scalar(1), b.vector(b.size("x", 1), b.size("x", 1)))


def swapped(b, op, shift=0):
    """op(query + shift, key)"""
    positions = b.count(b.size("x", 1))
    return b.op(op, b.op("Unsqueeze", b.op("Add", positions, b.ints(shift)), b.ints([1])), positions)


CAUSAL, WINDOW, BIAS = ("Packed", 1), ("PackedWindowed", 0), ("PackedBias", 0)
# What is visible, and the node for that, with its `causal`.
TRIANGLES = {
    "j <= i": (lambda b: b.triangle(), CAUSAL),
    "j < i + 1": (lambda b: b.triangle("Less", 1), CAUSAL),
    "not j > i": (lambda b: b.op("Not", b.triangle("Greater")), CAUSAL),
    "i >= j": (lambda b: swapped(b, "GreaterOrEqual"), CAUSAL),
    "i + 1 > j": (lambda b: swapped(b, "Greater", 1), CAUSAL),
    "not i < j": (lambda b: b.op("Not", swapped(b, "Less")), CAUSAL),
    "tril": (lambda b: b.cast(b.op("Trilu", ones(b), upper=0), bool), CAUSAL),
    "not triu": (lambda b: b.op("Equal", b.op("Trilu", ones(b), b.ints(1)), b.scalar(0)), CAUSAL),
    "j < i": (lambda b: b.triangle("Less"), BIAS),
    "j <= i + 1": (lambda b: b.triangle(shift=1), WINDOW),
    "j >= i": (lambda b: b.triangle("GreaterOrEqual"), WINDOW),
    "j > i": (lambda b: b.triangle("Greater"), BIAS),
    "i <= j": (lambda b: swapped(b, "LessOrEqual"), WINDOW),
    "triu": (lambda b: b.cast(b.op("Trilu", ones(b)), bool), WINDOW),
    "a window": (lambda b: b.op("And", b.triangle(), b.triangle("Greater", -3)), WINDOW),
    "a prefix": (lambda b: b.op("Or", b.triangle(), b.keys()), BIAS),
}


@pytest.mark.parametrize("spelling", TRIANGLES)
def test_only_the_causal_triangle_is_taken_for_it(spelling):
    b, (visible, expected) = Net(), TRIANGLES[spelling]
    kind, options = only_node(fused(b.finish(b.attention(bias=b.bias(visible(b))))))
    assert (kind, options["causal"]) == expected


@pytest.mark.parametrize(("diagonal", "causal"), [(0, 1), (1, 0)])
def test_a_stored_triangle(diagonal, causal):
    b = Net()
    bias = b.constant(np.where(np.tri(7, k=diagonal), 0, -np.inf).astype(np.float32))
    source = b.finish(b.attention(bias=bias), {"x": ["batch", 7, WIDTH]})
    assert only_node(fused(source))[1]["causal"] == causal


def test_a_triangle_from_the_first_key_is_not_causal_over_more_keys():
    b = Net()
    rows = b.op("Unsqueeze", b.count(b.size("other", 1)), b.ints([1]))
    y = b.attention("other", b.bias(b.op("LessOrEqual", b.count(b.size("x", 1)), rows)), memory="x")
    shape = ["batch", "targets", WIDTH]
    result = fused(b.finish(y, {"other": shape}, shape=shape), [feed(other=(6, 3, WIDTH))])
    assert only_node(result)[1]["causal"] == 0


def test_keys_that_a_special_id_shows_to_all_queries():
    b = Net()
    special = b.op("Equal", wide(b), b.ints(5))
    source = b.finish(b.attention(bias=b.bias(b.op("Or", b.triangle(), special), -np.inf)))
    assert only_node(fused(source, [feed(5 * MASK)]))[1]["causal"] == 0


def test_a_stored_mask_that_an_input_may_override():
    b = Net()
    source = b.finish(b.attention(bias=b.constant(np.zeros((7, 7), np.float32), "bias")), {"bias": [7, 7]})
    assert only_node(fused(source, [feed(), feed(bias=(7, 7))]))[0] == "PackedBias"


def decoder(fill):
    b = Net()
    return b.finish(b.attention(bias=b.bias(b.op("And", b.triangle(), b.keys()), fill), after=b.guard))


@pytest.mark.parametrize(("fill", "causal"), [(-np.inf, 1), (None, 0)])
def test_left_padding_under_a_finite_mask_sees_later_keys_as_in_the_source(fill, causal):
    result = fused(decoder(fill))
    assert only_node(result)[1]["causal"] == causal
    assert bias_shape(result, feed()) == (6, 1, 1, 7)


def test_a_right_padded_decoder_needs_no_bias():
    kind, options = only_node(fused(decoder(None), [feed(RIGHT_PADDED)], right_padded=True))
    assert (kind, options["causal"]) == ("PackedLengths", 1)


@pytest.mark.parametrize("shape", [(7,), (7, 7), (HEADS, 7, 7), (6, 1, 1, 7), (6, HEADS, 7, 7)])
def test_a_bias_that_is_an_input_is_never_taken_for_padding(shape):
    b = Net()
    source = b.finish(b.attention(bias="bias"), {"bias": list(shape)})
    assert only_node(fused(source, [feed(bias=shape)], right_padded=True))[0] == "PackedBias"


def test_a_boolean_mask_that_is_an_input():
    b = Net()
    y = b.attention(before=lambda scores: b.op("Where", "visible", scores, b.scalar(-1e9)))
    source = b.finish(y, {"visible": info("visible", ["batch", 1, "tokens", "tokens"], bool)})
    visible = (MASK[:, None, None] & MASK[:, None, :, None]).astype(bool)
    assert only_node(fused(source, [feed() | {"visible": visible}]))[0] == "PackedBias"


def test_blocks_share_one_bias():
    b = Net()
    keys = b.keys()
    first, second = attention_nodes(fused(b.finish(b.attention(b.attention(bias=b.bias(keys)), b.bias(keys)))).model)
    assert first.input[1] == second.input[1]


@pytest.mark.parametrize("seed", range(40))
def test_generated_blocks(seed):
    b = Net(seed=seed)

    def pick(*choices):
        return choices[b.random.integers(len(choices))]

    kv_heads, fill = pick(1, 2, HEADS), pick(None, -np.inf)
    masks = [
        lambda scores: PADDING[pick("times the lowest", "expanded", "expanded and filled", "-inf")](b, scores),
        lambda scores: b.op("Add", scores, b.bias(TRIANGLES[pick(*TRIANGLES)][0](b), fill)),
        lambda scores: b.op("Add", scores, b.weight(HEADS, 7, 7)),
        lambda scores: b.op("Div", scores, b.scalar(2)),
    ]

    def before(scores):
        for index in b.random.permutation(len(masks))[: pick(0, 1, 2, 3)]:
            scores = masks[index](scores)
        return scores

    def operand(heads):
        value = b.split(b.dense("x", heads * SIZE), heads)
        value = pick(lambda: value, lambda: value, lambda: b.op("Tanh", value))()
        return value if heads == HEADS else b.repeat(value, heads)

    source = b.finish(b.attend(operand(HEADS), operand(kv_heads), operand(kv_heads), before, b.guard))
    assert only_node(fused(source))[1]["kv_heads"] == kv_heads
