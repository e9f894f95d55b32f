"""Graphs with ONNX Runtime's own operators, as its model builders and generation tools write them."""

import numpy as np
import onnx
import pytest
from onnx import helper
from support.graphs import Builder, K, N, error, info, run, samples

import mixq_onnx
from mixq_onnx import MixQError
from mixq_onnx.graph import save
from mixq_onnx.graph.walk import opset_of


def normed(op_type, opset):
    b = Builder()
    hidden = b.op(op_type, b.linear("x", K, K), b.weight(K), axis=-1)
    hidden = b.op("Softmax", b.op("Unsqueeze", hidden, axes=[0]) if opset < 13 else hidden, axis=1)
    b.op(op_type, b.linear(b.op("Reshape", hidden, b.ints([-1, K]))), b.weight(N), axis=-1, out="y")
    return b.model({"x": ["rows", K]}, {"y": ["rows", N]}, opset)


@pytest.mark.parametrize("opset", [12, 14])
@pytest.mark.parametrize("op_type", ["SimplifiedLayerNormalization", "LayerNormalization"])
def test_the_opset_is_raised_around_the_runtimes_norms(op_type, opset, tmp_path):
    source, feeds = normed(op_type, opset), samples(9, K)
    fp8 = mixq_onnx.quantize(source, calib=feeds, scheme="fp8", dtype="fp16").model
    export = mixq_onnx.export_native(mixq_onnx.quantize(source, calib=feeds).model, tmp_path / "native.onnx")
    assert (opset_of(fp8), opset_of(onnx.load(export.files[0]))) == (19, 21)
    for model in (fp8, export.files[0]):
        assert error(run(source, feeds), run(model, feeds)) < 0.08
    assert all(onnx.defs.has(node.op_type) for node in onnx.load(export.files[0]).graph.node)


def test_an_op_that_the_new_opset_lacks_is_named():
    b = Builder()
    b.op("Affine", b.linear("x"), alpha=2.0, beta=1.0, out="y")
    with pytest.raises(MixQError, match="experimental Affine ended with opset 9"):
        mixq_onnx.quantize(b.model({"x": [9, K]}, {"y": [9, N]}, opset=9), scheme="w8a16")


def generator(op_type):
    """Return a model that generates tokens with a decoder of GPT-2's interface, whose layers are in its bodies."""
    top, vocabulary = Builder(), 50
    b = top.scope()
    hidden = b.op("Gather", b.weight(vocabulary, K), "input_ids")
    hidden = b.op("Tanh", b.linear(hidden, K, K, name="inner"))
    b.linear(hidden, K, vocabulary, name="head", out="logits")
    new = b.op("Unsqueeze", hidden, b.ints([0, 2]))
    b.op("Concat", "past_0", b.op("Concat", new, new, axis=0), axis=3, out="present_0")
    inputs = {name: info(name, ["batch", "tokens"], np.int32) for name in ("input_ids", "position_ids")}
    inputs |= {
        "attention_mask": info("attention_mask", ["batch", "total"], np.int32),
        "past_0": [2, "batch", 1, "past", K],
    }
    body = b.graph(inputs, {"logits": ["batch", "tokens", vocabulary], "present_0": [2, "batch", 1, "total", K]})
    counts = [top.constant(np.int32([value])) for value in ((8, 1, 2, 1) if op_type == "BeamSearch" else (8, 1))]
    options = {
        "init_decoder": body,
        "decoder": body,
        "eos_token_id": 0,
        "pad_token_id": 0,
        "model_type": 0,
        "domain": "com.microsoft",
    }
    top.op(op_type, "input_ids", *counts, "penalty", out="sequences", **options)
    shape = ["batch", 1, 8] if op_type == "BeamSearch" else ["batch", 8]
    ends = {"input_ids": info("input_ids", ["batch", "tokens"], np.int32), "penalty": [1]}
    model = top.model(ends, {"sequences": info("sequences", shape, np.int32)})
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


PROMPTS = [{"input_ids": np.int32([[3, 7, last]]), "penalty": np.float32([1])} for last in (9, 20)]


@pytest.mark.parametrize("options", [{}, {"dtype": "fp16"}, {"effort": "high"}], ids=str)
@pytest.mark.parametrize("op_type", ["BeamSearch", "GreedySearch"])
def test_a_search_generates_the_same_tokens(op_type, options, tmp_path):
    source = generator(op_type)
    result = mixq_onnx.quantize(source, calib=PROMPTS, **options)
    assert [(layer.key, layer.scheme) for layer in result.layers] == [("inner", "w8a16"), ("inner_2", "w8a16")]
    assert any(f"can't look inside {op_type}" in note for note in result.notes)
    (exported,) = mixq_onnx.export_native(result.model, tmp_path / "native.onnx").files
    for model in (result.model, exported):
        np.testing.assert_array_equal(run(model, PROMPTS), run(source, PROMPTS))


def test_a_large_search_keeps_its_bodies_weights_in_the_data_file(tmp_path, monkeypatch):
    monkeypatch.setattr(save, "ONE_FILE_LIMIT", 0)
    source = generator("BeamSearch")
    model, data = mixq_onnx.quantize(source, tmp_path / "out.onnx", scheme="w8a16").files
    assert model.stat().st_size < data.stat().st_size
    np.testing.assert_array_equal(run(model, PROMPTS), run(source, PROMPTS))


@pytest.mark.parametrize("op_type", ["BeamSearch", "GreedySearch"])
def test_compare_runs_a_search_and_says_why_its_layers_have_no_figures(op_type, tmp_path):
    onnx.save(generator(op_type), source := tmp_path / "source.onnx")
    (quantized,) = mixq_onnx.quantize(source, tmp_path / "out.onnx", calib=PROMPTS).files
    comparison = mixq_onnx.compare(source, quantized, PROMPTS, layers=True)
    assert (comparison.passed, comparison.outputs["sequences"].exact) == (True, 1)
    assert [layer.problem for layer in comparison.layers] == [f"it can't be measured inside {op_type}"] * 2
