"""`inspect`, `quantize` and `build` say what stays outside our kernels, why, and the cure."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from support.attending import Net
from support.command import run_mixq
from support.fusing import X, layer_norm
from support.graphs import Builder, K

import mixq_onnx
from mixq_onnx.execution import folder
from mixq_onnx.inspection import inspect_model

OPTIONS = {"scheme": "w8a16", "quantize_head": True}


def blocks(activation="Relu", count=3):
    """Return blocks of two layers, between ends that stay outside."""
    b = Builder()
    x = b.op("Abs", "x")
    for number in range(count):
        up = b.op(activation, b.linear(layer_norm(b, x), K, K, name=f"up{number}"), name=f"act{number}")
        x = b.op(
            "Add",
            x,
            b.linear(b.op("Reshape", up, b.op("Shape", up)) if activation == "Neg" else up, K, K, name=f"down{number}"),
        )
    return b.model({"x": X}, {b.op("Abs", x): X})


def attention():
    b = Net(np.float16)
    return b.finish(b.dense(b.attention(b.dense(b.attention()))))


def test_whole_blocks_leave_nothing_to_say(tmp_path, capsys, monkeypatch):
    assert mixq_onnx.quantize(attention(), **OPTIONS).outside == inspect_model(attention()).outside() == ()
    monkeypatch.chdir(tmp_path)
    onnx.save(blocks(), "source.onnx")
    for command in ("quantize source.onnx --scheme w8a16 --quantize-head -o out.onnx", "inspect out.onnx"):
        outcome = run_mixq(capsys, *command.split())
        assert (outcome.code, "Outside" in outcome.out) == (0, False)


@pytest.mark.parametrize(
    ("activation", "options", "ops", "reason", "cure"),
    [
        ("Elu", {}, {"Elu": 3}, "the activation isn't fused, as a fused op has only", None),
        ("Neg", {}, {"Neg": 3}, "no kernel of ours", None),
        ("Relu", {"exclude": "down[01]"}, {"Relu": 2, "MatMul": 2}, "float (matches --exclude)", "quantize that"),
        ("Relu", {"fuse": False}, {"Relu": 3, "Add": 2, "LayerNormalization": 2}, "but weren't", "--no-fuse"),
    ],
)
def test_each_cause_is_told_once(activation, options, ops, reason, cure):
    result = mixq_onnx.quantize(blocks(activation), **OPTIONS, **options)
    (group,) = result.outside
    assert (group.ops, group.places[0], reason in group.reason) == (ops, "act0", True)
    assert cure in group.cure if cure else group.cure is None
    assert [each.ops for each in inspect_model(result.model).outside()] == [ops]
    if "fuse" not in options:
        assert inspect_model(blocks(activation), quantize_head=True, **options).outside() == (group,)


def test_a_pass_names_its_own_cure():
    feed = {"x": np.ones((1, 4, K), np.float32)}
    groups = mixq_onnx.quantize(blocks(), calib=[feed], quantize_head=True, dynamic_outliers=True).outside
    assert {group.cure for group in groups} == {"leave out --dynamic-outliers"}


def test_one_odd_node_is_in_no_block():
    assert mixq_onnx.quantize(blocks("Neg", count=1), **OPTIONS).outside == ()


def test_each_command_shows_it(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(folder, "op_library", lambda *_, **__: Path("source.onnx"))
    monkeypatch.setattr(folder.Targets, "choices", lambda *_: {})
    onnx.save(blocks("Elu"), "source.onnx")
    for command in (
        "inspect source.onnx --quantize-head",
        "quantize source.onnx --scheme w8a16 --quantize-head -o out.onnx",
        "build out.onnx --runtime onnxruntime -o built --json built.json",
    ):
        assert "kernels: 3 nodes\n  3 times Elu: at act0, ...\n    Why: " in run_mixq(capsys, *command.split()).out
    (group,) = json.loads(Path("built.json").read_text())["outside"]
    assert (group["places"], group["ops"], group["cure"]) == (["act0", "act1", "act2"], {"Elu": 3}, None)


def test_an_engine_needs_its_attention_fused_in_the_file(tmp_path, capsys, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MIXQ_TENSORRT_INCLUDE", raising=False)
    mixq_onnx.quantize(attention(), "out.onnx", **OPTIONS)
    command = "build out.onnx -o out.engine --shape x:1x1x32:2x4x32:2x8x32 --arch 89 --no-tune --json built.json"
    assert "load_plugins('out.engine')" in run_mixq(capsys, *command.split()).out
    (group,) = json.loads(Path("built.json").read_text())["outside"]
    assert (group["ops"]["Softmax"], group["cure"]) == (2, "quantize with --fuse-attention")
