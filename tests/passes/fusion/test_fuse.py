"""A whole block through the commands that write and read fused models."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from support.command import run_mixq
from support.fusing import X, Y, feed_for, fused_ops, gelu
from support.graphs import Builder, error, op_types, run, save_samples

import mixq_onnx
from mixq_onnx.execution.native_export import export_native
from mixq_onnx.graph.walk import opset_of
from mixq_onnx.inspection import inspect_model
from mixq_onnx.models.llama import llama_block
from mixq_onnx.passes.linear.merged_layers import RECORD
from mixq_onnx.support.errors import MixQError

LAYERS = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]


@pytest.fixture(scope="module")
def block(tmp_path_factory):
    """A folder with source.onnx, calib, fused.onnx and plain.onnx."""
    folder, source = tmp_path_factory.mktemp("block"), llama_block(64, 160, np.float32)
    onnx.save(source, folder / "source.onnx")
    save_samples(folder / "calib", [feed_for(source)])
    for name in ("fused", "plain"):
        mixq_onnx.quantize(source, folder / f"{name}.onnx", calib=folder / "calib", outliers=4, fuse=name == "fused")
    assert len(op_types(onnx.load(folder / "fused.onnx"))) == 4
    return folder


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_llama_block_is_four_nodes(dtype):
    expected = ["Q_RmsNorm", "Q", "Q_AddRmsNormEmitsSum", "Q_SwiGluResidual"]
    assert fused_ops(llama_block(64, 160, dtype)) == expected


def test_the_file_defines_only_the_ops_that_it_uses(block):
    model = onnx.load(block / "fused.onnx")
    assert sorted(function.name for function in model.functions) == sorted(op_types(model))


def test_the_summary_and_no_fuse(block, tmp_path, capsys):
    command = ["quantize", block / "source.onnx", "-o", tmp_path / "out.onnx", "--scheme", "w8a16"]
    assert "Fused 7 layers, 2 norms, 1 activation, 2 Adds into 4 nodes" in run_mixq(capsys, *command).out
    plain = run_mixq(capsys, *command, "--no-fuse")
    assert (plain.code, "Fused" in plain.out) == (0, False)
    assert op_types(onnx.load(tmp_path / "out.onnx")).count("MixQLinearW8A16Rotated") == 7


def test_another_process_writes_the_same_bytes(block, tmp_path):
    options = ["-o", tmp_path / "out.onnx", "--calib", block / "calib", "--outliers", "4"]
    command = [sys.executable, "-c", "from mixq_onnx.cli.main import main; main()", "quantize", block / "source.onnx"]
    subprocess.run([*command, *options], check=True, env=os.environ | {"PYTHONHASHSEED": "1"})
    assert (tmp_path / "out.onnx").read_bytes() == (block / "fused.onnx").read_bytes()


def test_inspect_lists_every_layer(block):
    fused, plain = (inspect_model(block / name).rows for name in ("fused.onnx", "plain.onnx"))
    assert [row.key for row in fused] == LAYERS
    assert [(row.state, row.n, row.k) for row in fused] == [(row.state, row.n, row.k) for row in plain]


def test_each_layer_has_the_error_that_it_has_unfused(block):
    fused, plain = (
        mixq_onnx.compare(block / "source.onnx", block / name, block / "calib", layers=True).layers
        for name in ("fused.onnx", "plain.onnx")
    )
    assert [layer.name for layer in fused] == LAYERS
    for one, other in zip(fused, plain, strict=True):
        assert (one.own_error, one.quantized_bytes) == (other.own_error, other.quantized_bytes)
        assert one.accumulated_error == pytest.approx(other.accumulated_error, rel=0.05)


def test_the_native_export_is_that_of_the_unfused_model(block, tmp_path):
    for name in ("fused.onnx", "plain.onnx"):
        export_native(block / name, tmp_path / name)
    onnx.checker.check_model(tmp_path / "fused.onnx", full_check=True)
    feeds = [feed_for(block / "source.onnx")]
    assert error(run(tmp_path / "plain.onnx", feeds), run(tmp_path / "fused.onnx", feeds)) < 1e-3


def test_a_fused_model_is_not_quantized_twice(block):
    with pytest.raises(MixQError, match="is already quantized"):
        mixq_onnx.quantize(block / "fused.onnx", scheme="w8a16")


def test_every_node_is_a_plugin_layer(block):
    pytest.importorskip("tensorrt_rtx")
    shapes = [f"{name}:1x1x64:1x8x64:2x16x64" for name in ("x", "context")]
    assert mixq_onnx.build(block / "fused.onnx", shapes=shapes, architectures=[89], tune=False).plugin_layers == 4


@pytest.mark.parametrize("record", ["{", "5", '[["q", 64]]', '[["q", 193], ["k", -1]]', '[["q", "192"]]'])
def test_a_damaged_list_of_layers_is_refused(block, record):
    model = onnx.load(block / "fused.onnx")
    (entry,) = model.graph.node[0].metadata_props
    assert (entry.key, json.loads(entry.value)) == (RECORD, [[key, 64] for key in LAYERS[:3]])
    entry.value = record
    with pytest.raises(MixQError, match="is damaged: the list of layers"):
        inspect_model(model)


@pytest.mark.parametrize("damage", ["input", "output", "gamma"])
def test_a_damaged_fused_node_is_refused(block, tmp_path, damage):
    model = onnx.load(block / "fused.onnx")
    if damage == "gamma":
        node = model.graph.node[0]
        node.input[-1] = node.input[2]
    elif damage == "input":
        del model.graph.node[-1].input[-1]
    else:
        model.graph.node[-1].output.append("more")
    with pytest.raises(MixQError, match="is damaged"):
        export_native(model, tmp_path / "out.onnx")


@pytest.mark.parametrize(("activation", "opset"), [(gelu, 13), (lambda b, x: b.op("Tanh", x), 11)])
def test_the_opset_rises_only_if_something_fuses(activation, opset):
    b = Builder()
    b.linear(activation(b, b.op("Softmax", "x", axis=2)), out="y")
    source = b.model({"x": X}, {"y": Y}, opset=11, ir_version=6)
    assert "Reshape" not in fused_ops(source)
    assert opset_of(mixq_onnx.quantize(source, scheme="w8a16").model) == opset
