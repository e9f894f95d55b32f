"""ONNX's Attention op, against ONNX's reference of it."""

import numpy as np
import onnx
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator
from support.attending import HEADS, MASK, SIZE, Net, feed, only_node
from support.graphs import error, info, op_types, run

import mixq_onnx

BY_HEAD = ["batch", HEADS, "queries", SIZE]


def check(source, inputs):
    result = mixq_onnx.quantize(source, fuse_attention=True)
    onnx.checker.check_model(result.model, full_check=True)
    assert "Attention" not in op_types(result.model)
    with np.errstate(all="ignore"):
        assert error([ReferenceEvaluator(source).run(None, inputs)], run(result.model, [inputs])) < 1e-5
    return only_node(result)


def finish(b, y, opset=23, **options):
    return b.finish(y, opset=opset, ir_version=11, **options)


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("mask", [None, "boolean", "additive"])
@pytest.mark.parametrize("axes", [3, 4])
def test_self_attention_is_packed(axes, mask, causal):
    b = Net()
    operands = [b.dense("x", heads * SIZE) for heads in (HEADS, 2, 2)]
    masks = [] if mask is None else [b.op("Expand", b.keys(), b.vector(1, 1, b.size("x", 1), 1))]
    masks = [b.bias(*masks, -np.inf)] if mask == "additive" else masks
    if axes == 3:
        y = b.op("Attention", *operands, *masks, is_causal=causal, q_num_heads=HEADS, kv_num_heads=2)
    else:
        y = b.merge(b.op("Attention", *map(b.split, operands, (HEADS, 2, 2)), *masks, is_causal=causal, scale=0.2))
    kind, options = check(finish(b, y), feed())
    assert (kind, options["causal"], options["kv_heads"]) == ("PackedBias" if mask else "Packed", causal, 2)


@pytest.mark.parametrize(("past", "new"), [(0, 3), (5, 1), (4, 3)])
def test_a_cache(past, new):
    b, cache = Net(), ["batch", 2, "past", SIZE]
    operands = [b.dense("x", heads * SIZE) for heads in (HEADS, 2, 2)]
    options = {"is_causal": 1, "q_num_heads": HEADS, "kv_num_heads": 2}
    b.op("Attention", *operands, "", "past_k", "past_v", out=["y", "k", "v"], **options)
    outputs = dict.fromkeys("kv", ("batch", 2, "total", SIZE))
    source = finish(b, "y", inputs={"past_k": cache, "past_v": cache}, outputs=outputs)
    kind, options = check(source, feed(MASK[:, :new], past_k=(6, 2, past, SIZE), past_v=(6, 2, past, SIZE)))
    assert (kind, options["causal"]) == ("", 1)


def test_inside_a_function():
    b, body = Net(), [helper.make_node("Attention", ["x"] * 3, ["y"], q_num_heads=HEADS, kv_num_heads=HEADS)]
    function = helper.make_function("local", "Mix", ["x"], ["y"], body, [helper.make_opsetid("", 23)])
    assert check(finish(b, b.op("Mix", "x", domain="local"), functions=[function]), feed())[0] == "Packed"


def over_other_keys(*others, inputs=(), opset=23, **options):
    b, keys = Net(), ["batch", HEADS, "keys", SIZE]
    y = b.op("Attention", "q", "k", "v", *others, **options)
    return finish(b, y, opset, inputs={"q": BY_HEAD, "k": keys, "v": keys, **dict(inputs)}, shape=BY_HEAD)


def operands(**others):
    return feed(q=(6, HEADS, 3, SIZE), k=(6, HEADS, 7, SIZE), v=(6, HEADS, 7, SIZE)) | others


def test_is_causal_without_a_cache_starts_at_the_first_key():
    kind, options = check(over_other_keys(is_causal=1), operands())
    assert (kind, options["causal"]) == ("Bias", 0)


@pytest.mark.parametrize("causal", [0, 1])
def test_valid_lengths(causal):
    inputs = {"lengths": info("lengths", ["batch"], np.int64)}
    source = over_other_keys("", "", "", "lengths", inputs=inputs, opset=24, is_causal=causal)
    assert check(source, operands(lengths=np.array([7, 5, 3, 2, 1, 0])))[0] == "Bias"


@pytest.mark.parametrize("dtype", [bool, np.float32])
@pytest.mark.parametrize("length", [5, 7])
def test_a_mask_may_be_shorter_than_the_keys(length, dtype):
    source = over_other_keys("short", inputs={"short": info("short", ["queries", "some"], dtype)}, opset=24)
    assert check(source, operands(short=MASK[1:4, :length].astype(dtype)))[0] == "Bias"


@pytest.mark.parametrize(
    ("options", "packed", "separate"),
    [
        ({"softcap": 0.7}, "PackedCapped", "Capped"),
        ({"left_window_size": 2, "is_causal": 1}, "PackedWindowed", "Bias"),
        ({"left_window_size": 1, "right_window_size": 2}, "PackedWindowed", "Bias"),
    ],
)
def test_a_soft_cap_and_windows(options, packed, separate):
    b = Net()
    y = b.op("Attention", *(b.dense("x") for _ in "qkv"), q_num_heads=HEADS, kv_num_heads=HEADS, **options)
    assert check(finish(b, y, opset=25), feed())[0] == packed
    assert check(over_other_keys(opset=25, **options), operands())[0] == separate
