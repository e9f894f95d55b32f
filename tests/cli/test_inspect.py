"""`mixq inspect`."""

import re

import onnx
import pytest
from support.command import run_mixq
from support.graphs import Builder, K, N, samples, small_decoder
from support.layers import DYNAMIC_OPS, node_model

import mixq_onnx
from mixq_onnx.ops import SCHEMES, Linear
from mixq_onnx.plugins.launch.cases import random_case


def source():
    b = Builder()
    x = b.op("MatMul", b.op("MatMul", "x", b.weight(K, N, name="w1"), name="first"), b.weight(N, K, name="w2"))
    x = b.op("MatMul", b.op("MatMul", x, b.op("Transpose", x), name="[red]scores"), x, name="mix")
    b.op("MatMul", x, b.weight(K, 9, name="w3"), name="last", out="logits")
    return b.model({"x": ["rows", K]}, {"logits": ["rows", 9]})


@pytest.fixture
def inspect(tmp_path, capsys):
    def listed(model, *options):
        onnx.save(model, tmp_path / "m.onnx")
        done = run_mixq(capsys, "inspect", tmp_path / "m.onnx", *options)
        done.rows = {cells[0]: cells[1:] for cells in (re.split(r"  +", x.strip()) for x in done.out.splitlines())}
        return done

    return listed


def test_a_float_model_shows_what_quantize_would_do(inspect):
    rows = inspect(source(), "--exclude", "w2").rows
    assert rows["layer"] == ["weight", "op", "state", "N", "K"]
    assert rows["first"] == ["w1", "MatMul", "to be quantized", "40", "48"]
    assert rows["w2"] == ["w2", "MatMul", "skipped: matches --exclude", "48", "40"]
    result = mixq_onnx.quantize(source(), calib=samples(5, K), exclude="w2")
    assert [layer.key for layer in result.skipped] == ["w2", "[red]scores", "mix", "last"]
    for layer in result.skipped:
        assert f"skipped: {layer.reason}" in rows[layer.key]
    assert "3 to be quantized" in inspect(source(), "--quantize-head").out


def test_a_filter_matches_the_module_path_that_pytorch_records(inspect):
    model = source()
    model.graph.node[0].metadata_props.add(
        key="pkg.torch.onnx.name_scopes", value="['', 'net', 'net.0.q_proj', 'linear']"
    )
    rows = inspect(model, "--include", r"^net\.0\.q_proj$").rows
    assert ("to be quantized" in rows["first"], "to be quantized" in rows["w2"]) == (True, False)


def test_a_quantized_model_shows_its_layers_beside_the_float_ones(inspect):
    done = inspect(mixq_onnx.quantize(source(), calib=samples(5, K), outliers=3, exclude="w2").model)
    assert done.rows["first"] == ["MixQLinearW8A8", "w8a8", "40", "48", "3"]
    assert "to be quantized" in done.rows["w2"]


def test_a_fused_model_shows_each_layer_and_its_attention(inspect, tmp_path):
    result = mixq_onnx.quantize(small_decoder(tmp_path), calib=tmp_path / "calib", outliers=3, attention="int8")
    done = inspect(result.model)
    for layer in result.layers:
        assert done.rows[layer.key][1:] == ["w8a8", str(layer.n), str(layer.k), "3"]
    assert ("14 w8a8" in done.out, "2 fused attention in INT8" in done.out) == (True, True)
    with pytest.raises(mixq_onnx.MixQError, match=r"is already quantized.*fused attention: 2"):
        mixq_onnx.quantize(result.model, calib=tmp_path / "calib")


@pytest.mark.parametrize(("ops", "suffix"), [([*map(Linear, SCHEMES)], ""), (DYNAMIC_OPS, " with dynamic outliers")])
def test_every_op(inspect, ops, suffix):
    for op in ops:
        model = node_model(op, random_case(op, 7, 33, 2).packed)
        assert inspect(model).rows["fc"] == [op.name, op.scheme + suffix, "7", "33", "2"]


def set_version(model):
    next(a for a in model.graph.node[0].attribute if a.name == "plugin_version").s = b"99"


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (set_version, "upgrade mixq-onnx"),
        (lambda m: setattr(m.graph.node[0], "op_type", "MixQLinearW2A2"), "upgrade mixq-onnx"),
        (lambda m: m.graph.node[0].input.pop(), "has no stored bias"),
        (lambda m: m.graph.initializer[0].dims.reverse(), "shapes that don't agree"),
    ],
)
def test_a_newer_or_damaged_node_exits_with_2(inspect, damage, cause):
    damage(model := node_model(Linear("w8a8"), random_case(Linear("w8a8"), 7, 33, 2).packed))
    done = inspect(model)
    assert (done.code, cause in done.err, "m.onnx" in done.err) == (2, True, True)


def test_a_model_without_layers_and_a_filter_that_matches_nothing(inspect):
    b = Builder()
    b.op("Neg", "x", out="y")
    assert "no MatMul or Gemm" in inspect(b.model({"x": [1]}, {"y": [1]})).out
    assert inspect(source(), "--include", "absent").code == 2
