"""Every way of writing attention gives a node that computes what the source does."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support.attending import HEADS, SIZE, TOKENS, WIDTH, Net, attention_nodes, feed, fused, only_node
from support.graphs import BF16, info, op_types

SCALE = 0.3


def from_the_shape(b, q):
    """As PyTorch writes the default scale, here made to come to SCALE."""
    return b.op("Mul", b.op("Sqrt", b.op("Div", b.scalar(1), b.cast(b.size(q, 3)))), b.scalar(SCALE * SIZE**0.5))


@pytest.mark.parametrize("place", ["tokens", "q", "k", "both", "scores", "divided", "shape", "after the bias"])
def test_the_scale_may_stand_anywhere(place):
    b = Net()

    def scaled(x, *places, factor=SCALE):
        return b.op("Mul", b.scalar(factor), x) if place in places else x

    q = scaled(b.split(scaled(b.dense("x"), "tokens")), "q")
    k = scaled(b.split(b.dense("x"), perm=[0, 2, 3, 1]), "k")
    q, k = (scaled(x, "both", factor=SCALE**0.5) for x in (q, k))
    scores = b.op("MatMul", b.op("Mul", q, from_the_shape(b, q)) if place == "shape" else q, k)
    scores = b.op("Div", scores, b.scalar(1 / SCALE)) if place == "divided" else scaled(scores, "scores")
    scores = scaled(b.op("Add", b.op("Unsqueeze", b.cast("mask"), b.ints([1, 2])), scores), "after the bias")
    result = fused(b.finish(b.merge(b.op("MatMul", b.op("Softmax", scores, axis=3), b.split(b.dense("x"))))))
    kind, options = only_node(result)
    assert (kind, options["scale"]) == ("PackedBias", pytest.approx(SCALE))
    assert not {"Softmax", "Transpose", "Reshape"} & set(op_types(result.model))


def test_a_factor_of_v_is_not_taken_for_a_scale():
    b = Net()
    q, k, v = (b.split(b.dense("x")) for _ in "qkv")
    _, options = only_node(fused(b.finish(b.attend(q, k, b.op("Mul", v, b.scalar(3))))))
    assert options["scale"] == pytest.approx(SIZE**-0.5)


@pytest.mark.parametrize(("kv_heads", "axis", "read"), [(2, 2, 2), (1, 2, 1), (2, 1, HEADS)])
def test_repeated_kv_heads_are_read_once_unless_they_are_tiled(kv_heads, axis, read):
    b = Net()
    q = b.split(b.dense("x"))
    k, v = (b.repeat(b.split(b.dense("x", kv_heads * SIZE), kv_heads), kv_heads, axis) for _ in "kv")
    result = fused(b.finish(b.attend(q, k, v)))
    assert only_node(result)[1]["kv_heads"] == read
    assert ("Expand" in op_types(result.model)) == (read == HEADS)


def test_one_kv_head_may_be_broadcast_by_the_products():
    b = Net()
    k, v = (b.split(b.dense("x", SIZE), 1) for _ in "kv")
    kind, options = only_node(fused(b.finish(b.attend(b.split(b.dense("x")), k, v))))
    assert (kind, options["kv_heads"]) == ("Packed", 1)


@pytest.mark.parametrize(("past", "new"), [(0, 7), (6, 1), (4, 3)])
def test_a_cache_is_concatenated_as_before_and_its_mask_is_causal(past, new):
    b, cache = Net(), ["batch", 2, "past", SIZE]
    k, v = (b.op("Concat", f"past_{name}", b.split(b.dense("x", 2 * SIZE), 2), axis=2, out=name) for name in "kv")
    total = b.op("Add", b.size("past_k", 2), b.size("x", 1))
    seen = b.op("LessOrEqual", b.count(total), b.op("Unsqueeze", b.count(total, b.size("past_k", 2)), b.ints([1])))
    bias = b.bias(b.op("And", seen, b.keys()), -np.inf)
    y = b.attend(b.split(b.dense("x")), b.repeat(k, 2), b.repeat(v, 2), lambda s: b.op("Add", s, bias), b.guard)
    inputs = {"past_k": cache, "past_v": cache, "mask": info("mask", ["batch", "total"], np.int64)}
    source = b.finish(y, inputs, dict.fromkeys("kv", ("batch", 2, "total", SIZE)))
    result = fused(source, [feed(x=(6, new, WIDTH), past_k=(6, 2, past, SIZE), past_v=(6, 2, past, SIZE))])
    kind, options = only_node(result)
    assert (kind, options["causal"], options["kv_heads"]) == ("Bias", 1, 2)
    assert attention_nodes(result.model)[0].input[1:3] == ["k", "v"]


def test_cross_attention():
    b = Net()
    source = b.finish(
        b.attention("other", b.bias(b.keys()), memory="x"),
        {"other": ["batch", "targets", WIDTH]},
        shape=["batch", "targets", WIDTH],
    )
    assert only_node(fused(source, [feed(other=(6, 3, WIDTH))]))[0] == "Bias"


@pytest.mark.parametrize(("masked", "heads"), [("in four axes", HEADS), ("in three axes", 1), ("in both", HEADS)])
def test_heads_merged_into_the_batch(masked, heads):
    """As BART and nn.MultiheadAttention multiply them."""
    b = Net()
    batch, tokens = b.size("x", 0), b.size("x", 1)
    both = b.op("Mul", batch, b.ints(HEADS))
    q, k, v = (b.op("Reshape", b.split(b.dense("x")), b.vector(both, -1, SIZE)) for _ in "qkv")
    scores = b.op("MatMul", q, b.op("Transpose", k, perm=[0, 2, 1]))
    if masked != "in four axes":
        scores = b.op("Add", scores, "extra")
    if masked != "in three axes":
        apart = b.op("Reshape", scores, b.vector(batch, HEADS, tokens, tokens))
        scores = b.op("Reshape", b.op("Add", apart, b.bias(b.keys())), b.vector(both, tokens, tokens))
    y = b.op("Reshape", b.op("MatMul", b.op("Softmax", scores, axis=-1), v), b.vector(batch, HEADS, tokens, SIZE))
    source = b.finish(b.merge(y), {"extra": ["both", "tokens", "tokens"]})
    assert only_node(fused(source, [feed(extra=(rows, 7, 7)) for rows in (6 * HEADS, 1)]))[1]["heads"] == heads


def test_operands_that_are_the_inputs_and_a_result_that_keeps_its_heads():
    b, shape = Net(), ["batch", HEADS, "tokens", SIZE]
    y = b.op("MatMul", b.op("Softmax", b.scores("q", "k"), axis=-1), "v")
    source = b.finish(y, dict.fromkeys("qkv", shape), shape=shape)
    inputs = feed(**dict.fromkeys("qkv", (6, HEADS, 7, SIZE)))
    assert attention_nodes(fused(source, [inputs], calib=[inputs]).model)[0].input == ["q", "k", "v"]


@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (1, 7), (6, 1), (HEADS, HEADS)])
def test_fixed_shapes(batch, tokens):
    b = Net()
    source = b.finish(b.attention(bias=b.bias(b.keys())), shape=[batch, tokens, WIDTH])
    for value in source.graph.input:
        value.type.tensor_type.shape.dim[0].dim_value, value.type.tensor_type.shape.dim[1].dim_value = batch, tokens
    mask = (np.arange(tokens) != np.arange(batch)[:, None] + 1).astype(np.int64)
    assert only_node(fused(source, [feed(mask)]))[0] == "PackedBias"


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float16, 3e-3), (BF16, 2.4e-2)])
def test_sixteen_bits_with_the_softmax_in_fp32(dtype, tolerance):
    b = Net(dtype)
    bias = b.bias(b.keys())
    y = b.attention(before=lambda scores: b.cast(b.op("Add", scores, bias), np.float32), after=b.cast)
    result = fused(b.finish(y), [feed(dtype=dtype)], tolerance, where=slice(5))
    assert only_node(result)[1]["dtype"] == helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def test_converting_to_fp16_without_quantizing():
    b = Net()
    result = fused(b.finish(b.attention(bias=b.bias(b.keys()))), tolerance=3e-3, where=slice(5), dtype="fp16")
    assert only_node(result)[1]["dtype"] == TensorProto.FLOAT16


def test_an_old_opset_with_dropout_and_initializers_that_are_inputs():
    b = Net()
    source = b.finish(b.attention(after=lambda weights: b.op("Dropout", weights)), opset=10)
    source.graph.input.extend(
        info(t.name, t.dims, onnx.numpy_helper.to_array(t).dtype) for t in source.graph.initializer
    )
    result = fused(source)
    assert only_node(result)[0] == "Packed"
    assert any("Converted from opset 10 to 13" in note for note in result.notes)


def test_blocks_in_both_branches_of_an_if_with_a_mask_from_outside():
    b, branches = Net(), {}
    bias = b.op("Expand", b.bias(b.keys()), b.vector(1, 1, b.size("x", 1), 1))
    for name in ("then_branch", "else_branch"):
        inner = Net()
        inner.random, inner.counter = b.random, b.counter
        branches[name] = inner.graph({}, {inner.attention(bias=bias): [*TOKENS, WIDTH]})
    source = b.finish(b.op("If", "first", **branches), {"first": info("first", [], bool)})
    result = fused(source, [feed() | {"first": np.array(first)} for first in (True, False)])
    assert [block.op_type for block in result.attention] == ["MixQAttentionPackedBias"] * 2


def test_int8_is_close_and_not_equal():
    b = Net()
    source = b.finish(b.attention(bias=b.bias(b.keys())))
    assert only_node(fused(source, tolerance=0.02, attention="int8"))[0] == "PackedBiasInt8"
    with pytest.raises(AssertionError):
        fused(source, tolerance=1e-4, attention="int8")
