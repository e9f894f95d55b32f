"""--dtype fp16."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator
from support.graphs import BF16, Builder, K, N, chain, check, error, info, run, samples

import mixq_onnx
from mixq_onnx import MixQError
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.graph.types import value_types
from mixq_onnx.graph.walk import all_nodes, attributes
from mixq_onnx.passes.fp16.convert import to_16_bits
from mixq_onnx.passes.fp16.precision import FP16


def input_types(model, op_type):
    """ONNX Runtime's CPU provider computes fp16 in fp32, so a run alone wouldn't show what a GPU would overflow."""
    types = value_types(load_model(model))
    return {types[n.input[0]].tensor_type.elem_type for n in all_nodes(model.graph) if n.op_type.startswith(op_type)}


def test_layers_and_the_rest_become_fp16_but_not_the_inputs_and_outputs():
    source = chain(width=128)
    result = check(source, samples(9, 128), layers=2, dtype="fp16", exclude="fc1")
    assert input_types(result.model, "MixQ") == input_types(result.model, "MatMul") == {TensorProto.FLOAT16}
    assert result.model.graph.input == source.graph.input
    assert result.output_bytes < 0.4 * result.source_bytes


def rms_norm(b, x):
    mean = b.op("ReduceMean", b.op("Pow", x, b.op("Constant", value_float=2.0)), axes=[-1])
    return b.op("Mul", x, b.op("Reciprocal", b.op("Sqrt", b.op("Add", mean, b.constant(np.float32(1e-12))))))


@pytest.mark.parametrize("nested", [False, True])
def test_a_norm_stays_fp32_from_its_square_to_its_root(nested):
    b = Builder()
    large = b.op("Mul", b.linear("x", K, K), b.constant(np.float32(2000)))
    if nested:
        scopes = [b.scope(), b.scope()]
        then, otherwise = (s.graph({}, {s.linear(rms_norm(s, large)): ["rows", N]}) for s in scopes)
        b.op("If", "flag", then_branch=then, else_branch=otherwise, out="y")
    else:
        b.linear(rms_norm(b, large), out="y")
    source = b.model({"x": ["rows", K], "flag": info("flag", [], bool)}, {"y": ["rows", N]})
    model = check(source, samples(9, K, flag=True), layers=2 + nested, dtype="fp16", fuse=False).model
    producers = {name: node.op_type for node in all_nodes(model.graph) for name in node.output}
    assert {producers[node.input[0]] for node in all_nodes(model.graph) if node.op_type == "ReduceMean"} == {"Pow"}
    assert input_types(model, "Pow") == input_types(model, "Sqrt") == {TensorProto.FLOAT}
    assert input_types(model, "MixQ") == {FP16}


def test_rotary_angles_stay_exact_at_large_positions():
    b = Builder()
    angles = b.op("Mul", b.op("Cast", "positions", to=1), b.constant(np.linspace(0.1, 1, K, dtype=np.float32)))
    b.linear(b.op("Mul", "x", b.op("Cos", angles)), out="y")
    source = b.model({"x": [9, K], "positions": info("positions", [9, 1], np.int64)}, {"y": [9, N]})
    result = check(source, samples(9, K, positions=np.arange(30001, 30010)[:, None]), dtype="fp16")
    assert input_types(result.model, "Cos") == {TensorProto.FLOAT}
    assert input_types(result.model, "MixQ") == {FP16}


def test_a_large_mask_of_the_lowest_float_stays_finite():
    b = Builder()
    mask = np.triu(np.full((N, N), np.finfo(np.float32).min), 1)
    keep = b.op("Mul", b.constant(mask), b.op("Cast", "on", to=1))  # zero times infinity would be NaN
    b.linear(b.op("Softmax", b.op("Add", b.linear("x"), keep)), N, N, out="y")
    source = b.model({"x": [N, K], "on": info("on", [], bool)}, {"y": [N, N]})
    result = check(source, samples(N, K, on=True) + samples(N, K, on=False), layers=2, dtype="fp16")
    assert input_types(result.model, "MixQ") == {FP16}


@pytest.mark.parametrize(("own", "dtype", "other"), [(np.float16, "fp16", "bf16"), (BF16, "bf16", "fp16")])
def test_a_16_bit_model_is_left_as_it_is_and_the_other_type_is_refused(own, dtype, other):
    source, feeds = chain(dtype=own), samples(9, 64, dtype=own)
    assert mixq_onnx.quantize(source, calib=feeds, dtype=dtype).model == mixq_onnx.quantize(source, calib=feeds).model
    with pytest.raises(MixQError, match=f"--dtype {other} converts fp32 models, but .* is {dtype}"):
        mixq_onnx.quantize(source, calib=feeds, dtype=other)


def in_true_fp16(source, feed):
    """Return the source's outputs and the converted model's. Unlike ONNX Runtime, this evaluator rounds every value."""
    converted = to_16_bits(prepare(load_model(source)), FP16, {}).to_proto()
    onnx.checker.check_model(converted, full_check=True)
    assert input_types(converted, "MatMul") == {FP16}
    run(converted, [feed])
    return [ReferenceEvaluator(model).run(None, feed) for model in (source, converted)]


def as_float(b, integers):
    return b.op("Cast", integers, to=TensorProto.FLOAT)


def length(b):
    return b.op("Gather", b.op("Shape", "x"), b.ints(0))


def through_if(b, value):
    then, otherwise = (s.graph({}, {s.op("Identity", value): None}) for s in (b.scope(), b.scope()))
    return b.op("If", b.constant(True), then_branch=then, else_branch=otherwise)


def counted_in_a_loop(b):
    s = b.scope()
    again = s.op("Identity", "go")
    ends = {again: info(again, [], bool), s.op("Add", "count", s.number(1)): [], s.op("Identity", "count"): []}
    body = s.graph({"step": info("step", [], np.int64), "go": info("go", [], bool), "count": []}, ends)
    _, counts = b.op("Loop", length(b), b.constant(True), b.number(0), body=body, out=["total", "counts"])
    return b.op("Reshape", counts, b.ints([-1]))


LENGTH = 2051
POSITIONS = {
    "a float range": lambda b: b.op("Range", b.number(0), as_float(b, length(b)), b.number(1)),
    "an integer range": lambda b: as_float(b, b.op("Range", b.ints(0), length(b), b.ints(1))),
    "an integer input": lambda b: as_float(b, "indices"),
    "a float input": lambda b: b.op("Identity", "positions"),
    "a summed mask": lambda b: b.op("Sub", b.op("CumSum", as_float(b, "attention_mask"), b.ints(0)), b.number(1)),
    "a stored range": lambda b: b.op(
        "Slice", b.constant(np.arange(4000, dtype=np.float32)), b.ints([0]), b.op("Shape", "indices")
    ),
    "a branch": lambda b: through_if(b, as_float(b, "indices")),
    "a loop": counted_in_a_loop,
}


@pytest.mark.parametrize("way", POSITIONS)
def test_positions_and_the_constants_that_they_share_with_activations_stay_exact(way):
    b = Builder()
    shared = b.number(2049)
    b.op("Sub", POSITIONS[way](b), b.op("Identity", shared), out="distance")
    b.op("Div", b.linear("x"), shared, out="y")
    vectors = {name: info(name, ["rows"], np.int64) for name in ("indices", "attention_mask")}
    source = b.model({"x": ["rows", K], "positions": ["rows"], **vectors}, {"distance": ["rows"], "y": ["rows", N]})
    steps = np.arange(LENGTH)
    (feed,) = samples(LENGTH, K, count=1, indices=steps, positions=np.float32(steps), attention_mask=steps * 0 + 1)
    expected, actual = in_true_fp16(source, feed)
    np.testing.assert_array_equal(actual[0], steps - 2049)
    assert 0 < error([expected[1:]], [actual[1:]]) < 0.003


def test_a_mean_over_more_tokens_than_fp16_can_count():
    b = Builder()
    count = b.op("Max", b.op("ReduceSum", as_float(b, "mask")), b.number(1e-9))
    b.op("Div", b.op("Mul", b.linear("x"), b.number(100)), count, out="y")
    source = b.model({"x": [1, K], "mask": info("mask", ["rows"], np.int64)}, {"y": [1, N]})
    expected, actual = in_true_fp16(source, samples(1, K, mask=np.ones(70_000, np.int64))[0])
    assert error([expected], [actual]) < 0.003


def test_a_mask_of_any_name_still_gets_a_finite_fill():
    b = Builder()
    fill = b.op("Mul", b.op("Sub", b.number(1), as_float(b, "real")), b.number(np.finfo(np.float32).min))
    b.op("Softmax", b.op("Add", b.op("Tanh", b.linear("x")), fill), out="y")
    source = b.model({"x": [1, K], "real": info("real", [N], np.int64)}, {"y": [1, N]})
    expected, actual = in_true_fp16(source, samples(1, K, real=np.zeros(N, np.int64))[0])
    assert error([expected], [actual]) < 0.003


@pytest.mark.parametrize(
    "build",
    [
        lambda b, x: b.op("Cast", b.op("DynamicQuantizeLinear", x, out=["q", "scale", "zero"])[0], to=1),
        lambda b, x: b.op("DequantizeLinear", b.op("QuantizeLinear", x, b.number(0.01)), b.number(0.01)),
        lambda b, x: b.op("Resize", x, "", b.constant(np.float32([1, 1]))),
        lambda b, x: b.op("ConcatFromSequence", b.op("SplitToSequence", x), axis=0),
        lambda b, x: b.op("Add", x, b.op("EyeLike", x, dtype=1)),
        lambda b, x: b.op("CumSum", b.op("SimplifiedLayerNormalization", x, b.weight(K)), b.ints(0)),
        lambda b, x: b.op("CDist", x, b.weight(K, K), domain="com.microsoft"),
    ],
)
def test_an_op_gets_fp32_wherever_it_cannot_take_fp16(build):
    b = Builder()
    b.linear(build(b, b.linear("x", K, K)), out="y")
    source, feeds = b.model({"x": [9, K]}, {"y": [9, N]}), samples(9, K)
    source.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    result = mixq_onnx.quantize(source, scheme="w8a16", dtype="fp16")
    assert error(run(source, feeds), run(result.model, feeds)) < 0.03
    assert {attributes(node)["dtype"] for node in result.model.graph.node if "MixQ" in node.op_type} == {FP16}
