"""Packed attention reads what one projection wrote."""

from itertools import permutations

import pytest
from support.attending import HEADS, SIZE, TOKENS, WIDTH, Net, attention_nodes, feed, fused, only_node
from support.graphs import error, op_types, run

import mixq_onnx

CALIBRATION = [feed(seed=2)]


def producer(result):
    (node,) = attention_nodes(result.model)
    return next(other for other in result.model.graph.node if node.input[0] in other.output)


def grouped(order="qkv"):
    b = Net()
    x = b.op("LayerNormalization", "x", b.weight(WIDTH), b.weight(WIDTH))
    heads = {"q": HEADS, "k": 2, "v": 2}
    made = {name: b.split(b.dense(x, heads[name] * SIZE), heads[name]) for name in order}
    return b.finish(b.dense(b.attend(made["q"], b.repeat(made["k"], 2), b.repeat(made["v"], 2))))


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
@pytest.mark.parametrize("order", ["".join(order) for order in permutations("qkv")])
def test_quantized_layers_in_any_order(order, scheme):
    options = {"calib": CALIBRATION, "scheme": scheme}
    unfused = mixq_onnx.quantize(grouped(order), **options)
    result = mixq_onnx.quantize(grouped(order), fuse_attention=True, **options)
    assert producer(result).op_type.endswith("_LayerNorm")
    assert not {"Split", "Concat", "Transpose", "Reshape"} & set(op_types(result.model))
    assert error(run(unfused.model, [feed()]), run(result.model, [feed()])) < 1e-5
    assert result.output_bytes < unfused.output_bytes + 8000  # the function's size, and no second weight


def test_float_layers_become_one_even_if_some_have_no_bias():
    b = Net()
    result = fused(b.finish(b.attend(*map(b.split, (b.dense("x"), b.linear("x", WIDTH, WIDTH), b.dense("x"))))))
    assert op_types(result.model).count("MatMul") == 1


@pytest.mark.parametrize(("order", "reads"), [("qkv", "Add"), ("kqv", "Concat")])
def test_the_models_own_merged_projection(order, reads):
    b = Net()
    b.op("Split", b.dense("x", 3 * WIDTH), axis=2, out=list(order))
    assert producer(fused(b.finish(b.attend(*map(b.split, "qkv"))))).op_type == reads


def test_layers_that_are_not_merged_are_concatenated():
    assert producer(fused(grouped(), tolerance=0.03, calib=CALIBRATION, fuse=False)).op_type == "Concat"


def test_a_model_that_is_already_quantized():
    quantized = mixq_onnx.quantize(grouped("kvq"), calib=CALIBRATION).model
    assert producer(fused(quantized)).op_type == "MixQLinearW8A8_LayerNorm"


def test_keys_that_are_also_an_output_are_read_by_head():
    b = Net()
    q, k, v = (b.split(b.dense("x")) for _ in "qkv")
    result = fused(b.finish(b.attend(q, k, v), outputs={k: [TOKENS[0], HEADS, TOKENS[1], SIZE]}))
    assert only_node(result)[0] == ""
