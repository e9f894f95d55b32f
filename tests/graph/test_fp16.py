"""--dtype fp16."""

import numpy as np
import pytest
from onnx import TensorProto
from support.graphs import BF16, Builder, K, N, chain, check, info, samples

import mixq_onnx
from mixq_onnx import MixQError
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.types import value_types
from mixq_onnx.graph.walk import all_nodes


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


def test_rotary_angles_stay_exact_at_large_positions():
    b = Builder()
    angles = b.op("Mul", b.op("Cast", "positions", to=1), b.constant(np.linspace(0.1, 1, K, dtype=np.float32)))
    b.linear(b.op("Mul", "x", b.op("Cos", angles)), out="y")
    source = b.model({"x": [9, K], "positions": info("positions", [9, 1], np.int64)}, {"y": [9, N]})
    result = check(source, samples(9, K, positions=np.arange(30001, 30010)[:, None]), dtype="fp16")
    assert input_types(result.model, "Cos") == {TensorProto.FLOAT}


def test_a_large_mask_of_the_lowest_float_stays_finite():
    b = Builder()
    mask = np.triu(np.full((N, N), np.finfo(np.float32).min), 1)
    keep = b.op("Mul", b.constant(mask), b.op("Cast", "on", to=1))  # zero times infinity would be NaN
    b.linear(b.op("Softmax", b.op("Add", b.linear("x"), keep)), N, N, out="y")
    source = b.model({"x": [N, K], "on": info("on", [], bool)}, {"y": [N, N]})
    check(source, samples(N, K, on=True) + samples(N, K, on=False), layers=2, dtype="fp16")


def test_activations_beyond_fp16_are_refused():
    feeds = [{"x": feed["x"] * 1e6} for feed in samples(9, 64)]
    with pytest.raises(MixQError, match=r"can't run in fp16: the input of layer 'fc0' reaches \d"):
        mixq_onnx.quantize(chain(), calib=feeds, dtype="fp16")


def test_an_fp16_model_is_left_as_it_is_and_bf16_is_refused():
    source, feeds = chain(dtype=np.float16), samples(9, 64, dtype=np.float16)
    assert mixq_onnx.quantize(source, calib=feeds, dtype="fp16").model == mixq_onnx.quantize(source, calib=feeds).model
    with pytest.raises(MixQError, match="is bf16"):
        mixq_onnx.quantize(chain(dtype=BF16), calib=feeds, dtype="fp16")
