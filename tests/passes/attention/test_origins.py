"""Equal sizes are not equal meaning: what counts as the tokens, as one sequence, and as its padding."""

import numpy as np
import pytest
from support.attending import MASK, RIGHT_PADDED, TOKENS, WIDTH, Net, feed, fused, only_node
from support.graphs import info

import mixq_onnx

PADDED = MASK[:5]  # every sequence has a token


def kinds(result):
    return [block.op_type.removeprefix("MixQAttention") for block in result.attention]


def square_mask(batch):
    """A mask with as many tokens as the model has columns."""
    return (np.random.default_rng(0).random((batch, WIDTH)) < 0.6).astype(np.int64)


def fixed(mask):
    return {"x": [*mask.shape, WIDTH], "mask": info("mask", mask.shape, np.int64)}


@pytest.mark.parametrize("batch", [1, 3, WIDTH])
def test_a_weight_with_a_row_for_each_token_is_not_packed(batch):
    b, mask = Net(), square_mask(batch)
    source = b.finish(b.layer(b.op("Add", "x", b.weight(WIDTH, WIDTH)), b.bias(b.keys())), fixed(mask))
    assert kinds(fused(source, [feed(mask)], where=mask != 0, remove_padding=True)) == ["Varlen"]


def test_columns_that_change_places_with_as_many_tokens():
    b, mask = Net(), square_mask(2)
    bias = b.bias(b.keys())
    source = b.finish(b.layer(b.op("Transpose", b.layer("x", bias), perm=[0, 2, 1]), bias), fixed(mask))
    with pytest.raises(mixq_onnx.MixQError, match="between its blocks may mix padding into real tokens"):
        mixq_onnx.quantize(source, remove_padding=True)


@pytest.mark.parametrize("tokens", [TOKENS, PADDED.shape], ids=["one name", "one size"])
def test_two_sequences_of_one_length_stay_two(tokens):
    b, shape = Net(), [*tokens, WIDTH]
    bias = b.bias(b.keys())
    y = b.attention("other", bias, memory=b.layer("x", bias))
    source = b.finish(y, {"x": shape, "other": shape, "mask": info("mask", tokens, np.int64)}, shape=shape)
    result = fused(source, [feed(PADDED, other=(*PADDED.shape, WIDTH))], remove_padding=True)
    assert kinds(result) == ["Varlen", "Bias"]


NOT_PADDING = {
    "stored": lambda b: b.constant(MASK[[3] * 6]),
    "reversed": lambda b: b.op("Slice", "mask", *map(b.ints, ([-1], [-99], [1], [-1]))),
    "inverted": lambda b: b.op("Equal", "mask", b.ints(0)),
    "from the tokens": lambda b: b.op("Greater", b.op("Gather", "x", b.ints(0), axis=2), b.scalar(0)),
}


@pytest.mark.parametrize("flags", NOT_PADDING)
def test_a_flag_for_each_key_is_not_always_padding(flags):
    b = Net()
    source = b.finish(b.attention(bias=b.bias(b.keys(NOT_PADDING[flags](b)))), fixed(MASK))
    assert only_node(fused(source, [feed(RIGHT_PADDED)], right_padded=True))[0] == "PackedBias"
    (block,) = fused(source, remove_padding=True).attention
    assert block.reason == "the keys that it hides don't come from the mask input of their sequence"


def weights(b):
    return b.op("Unsqueeze", b.cast("mask"), b.ints([2]))


@pytest.mark.parametrize(("is_tested_for_zero", "kind"), [(True, "Varlen"), (False, "PackedBias")])
def test_a_float_mask_may_hold_a_half(is_tested_for_zero, kind):
    b, mask = Net(), np.where(PADDED[::-1], PADDED, PADDED / 2).astype(np.float32)
    visible = b.keys() if is_tested_for_zero else b.keys(b.op("Equal", "mask", b.scalar(1)))
    y = b.op("Mul", b.layer("x", b.bias(visible)), weights(b))
    assert kinds(fused(b.finish(y, {"mask": TOKENS}), [feed(mask)], remove_padding=True)) == [kind]


def test_a_later_block_may_read_a_float_mask_otherwise():
    def source(through):
        b, shape = Net(), ["batch", "targets", WIDTH]
        y = b.attention("other", b.bias(b.keys(b.cast("mask", through))), memory=b.layer("x", b.bias(b.keys())))
        return b.finish(y, {"mask": TOKENS, "other": shape}, shape=shape)

    inputs = feed((PADDED / 2).astype(np.float32), other=(5, 3, WIDTH))
    assert kinds(fused(source(bool), [inputs], remove_padding=True)) == ["Varlen", "Bias"]
    with pytest.raises(mixq_onnx.MixQError, match="a later block doesn't hide the same padding"):
        mixq_onnx.quantize(source(np.int64), remove_padding=True)


def convolved(b, x):
    y = b.op("Conv", b.op("Transpose", x, perm=[0, 2, 1]), b.weight(WIDTH, WIDTH, 3), pads=[1, 1])
    return b.op("Transpose", y, perm=[0, 2, 1])


def masked_maximum(b, x):
    return b.op("ReduceMax", b.op("Where", b.cast(weights(b), bool), x, b.scalar(-1e9)), axes=[1])


# What follows the encoder, and the node that keeps its padding.
HEADS = {
    "convolution": (convolved, "Conv"),
    "masked convolution": (lambda b, x: convolved(b, b.op("Mul", x, weights(b))), None),
    "mean": (lambda b, x: b.op("ReduceMean", x, axes=[1]), "ReduceMean"),
    "masked maximum": (masked_maximum, None),
    "maximum after a factor": (lambda b, x: b.op("ReduceMax", b.op("Mul", x, weights(b)), axes=[1]), None),
    "Softmax over tokens": (lambda b, x: b.op("Softmax", x, axis=1), "Softmax"),
    "first token": (lambda b, x: b.op("Gather", x, b.ints([0]), axis=1), None),
    "last token": (lambda b, x: b.op("Gather", x, b.ints([-1]), axis=1), "Gather"),
}


def encoder_with(head):
    b = Net()
    return b.finish(HEADS[head][0](b, b.layer("x", b.bias(b.keys()))), shape=[None] * 3)


@pytest.mark.parametrize("head", HEADS)
def test_padding_stays_where_a_later_node_reads_it(head):
    (block,) = fused(encoder_with(head), [feed(PADDED)], remove_padding=True).attention
    if reader := HEADS[head][1]:
        assert block.op_type == "MixQAttentionPackedBias"
        assert block.reason.startswith(f"a {reader} ")
    else:
        assert block.op_type == ("MixQAttentionVarlenBias" if head == "first token" else "MixQAttentionVarlen")


def test_the_first_token_is_real_under_right_padding():
    result = fused(encoder_with("first token"), [feed(RIGHT_PADDED)], remove_padding=True, right_padded=True)
    assert kinds(result) == ["Varlen"]


def test_a_finite_fill_is_a_hard_mask_only_where_a_query_sees_a_real_key():
    b = Net()
    padding = b.op("Mul", b.op("Sub", b.scalar(1), b.cast(b.op("Unsqueeze", "mask", b.ints([1, 2])))), b.scalar(-1e4))
    source = b.finish(
        b.attention(before=lambda s: b.op("Add", b.op("Where", b.triangle(), s, b.scalar(-1e4)), padding))
    )
    with pytest.raises(mixq_onnx.MixQError, match="it replaces scores by a finite value"):
        mixq_onnx.quantize(source, fuse_attention=True)
    assert kinds(fused(source, [feed(RIGHT_PADDED)], right_padded=True)) == ["PackedLengths"]
    assert kinds(fused(source, where=MASK != 0, remove_padding=True)) == ["Varlen"]


def test_a_mask_as_bart_makes_it():
    b = Net()
    square = b.vector(b.size("mask", 0), 1, b.size("mask", 1), b.size("mask", 1))
    hidden = b.op("Sub", b.scalar(1), b.cast(b.op("Expand", b.op("Unsqueeze", "mask", b.ints([1, 2])), square)))
    source = b.finish(b.layer("x", b.op("Where", b.cast(hidden, bool), b.scalar(b.lowest), hidden)))
    assert kinds(fused(source, where=MASK != 0, remove_padding=True)) == ["Varlen"]
    assert kinds(fused(source, [feed(MASK * np.arange(-2, 5))])) == ["PackedBias"]
