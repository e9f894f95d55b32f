"""Engines of a merged decoder, whose layers are inside an If."""

import json
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.command import run_mixq
from support.graphs import error, merged_decoder, merged_samples, op_types, run

import mixq_onnx
from mixq_onnx import MixQError
from mixq_onnx.execution import engine_runner
from mixq_onnx.graph.branches import switches, take_branches
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare

pytest.importorskip("tensorrt_rtx")

SHAPES = ["x:1x64:8x64:64x64", "past:0x64:8x64:64x64"]
OPTIONS = {"shapes": SHAPES, "architectures": [89], "tune": False}


def quantized(source=None, **options):
    return mixq_onnx.quantize(source or merged_decoder(), calib=merged_samples(), quantize_head=True, **options).model


def with_condition(*nodes):
    """Return the merged decoder, with these nodes to compute its If's `condition`."""
    source = merged_decoder()
    source.graph.node[0].input[0] = "condition"
    for node in reversed(nodes):
        source.graph.node.insert(0, node)
    return source


NEGATED = [helper.make_node("Squeeze", ["use_cache_branch"], ["flag"]), helper.make_node("Not", ["flag"], ["other"])]
COMPUTED = [
    helper.make_node("Size", ["past"], ["size"]),
    helper.make_node("Constant", [], ["zero"], value=numpy_helper.from_array(np.array(0))),
    helper.make_node("Greater", ["size", "zero"], ["condition"]),
]


@pytest.mark.parametrize(
    ("nodes", "switch", "flips"),
    [
        ([*NEGATED, helper.make_node("Not", ["other"], ["condition"])], "use_cache_branch", False),
        ([*NEGATED, helper.make_node("Identity", ["other"], ["condition"])], "use_cache_branch", True),
        (COMPUTED, "condition", False),
    ],
    ids=["passed on", "negated", "computed"],
)
def test_a_branch_alone_computes_what_the_whole_model_does(nodes, switch, flips):
    source = with_condition(*nodes)
    model = prepare(load_model(mixq_onnx.quantize(source, scheme="w8a16", quantize_head=True).model))
    assert switches(model) == [switch]
    for cached, feed in zip((True, False), merged_samples(), strict=True):
        feed["use_cache_branch"] ^= flips
        branch = take_branches(model, {switch: cached != flips})
        names = [value.name for value in branch.inputs]
        assert ("If" in op_types(branch.proto), "past" in names, switch in names) == (False, cached, False)
        alone = run(branch.to_proto(), [{name: feed[name] for name in names}])
        assert error(run(model.to_proto(), [feed]), alone) < 1e-6


@pytest.mark.parametrize(("value", "inputs"), [("true", ["x", "past"]), ("false", ["x"])])
def test_the_command_builds_the_named_branch(value, inputs, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(quantized(), "model.onnx")
    flags = [*(f"--shape={shape}" for shape in SHAPES), "--arch=89", f"--branch=use_cache_branch={value}"]
    assert run_mixq(capsys, "build", "model.onnx", "-o", "a.engine", "--json", "a.json", *flags).code == 0
    described = json.loads((tmp_path / "a.json").read_text())
    assert (described["plugin_layers"], list(described["shapes"])) == (1, inputs)
    assert "'use_cache_branch'" in described["notes"][0]


def test_both_branches_build_together_where_no_plugin_needs_a_workspace():
    model = mixq_onnx.quantize(merged_decoder(dtype=np.float16), scheme="w8a16", quantize_head=True).model
    assert mixq_onnx.build(model, **OPTIONS).plugin_layers == 2


def test_a_switch_with_a_default_takes_that_branch_unless_the_other_is_named():
    model = quantized()
    model.graph.initializer.append(numpy_helper.from_array(np.array([False]), "use_cache_branch"))
    default, named = (mixq_onnx.build(model, branches=each, **OPTIONS) for each in ({}, {"use_cache_branch": True}))
    assert (list(default.shapes), list(named.shapes), named.notes) == (["x"], ["x", "past"], ())
    assert "default of 'use_cache_branch' as a constant" in default.notes[1]


def test_a_refusal_inside_an_if_names_the_flag():
    with pytest.raises(MixQError, match="with --branch use_cache_branch=true and then with false"):
        mixq_onnx.build(quantized(), **OPTIONS)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--branch", "use_cache_branch"], "is not NAME=true or NAME=false"),
        (["--branch", "x=true"], "chooses no branch of an If. It can name 'use_cache_branch'"),
        (["--branch", "x=true", "--branch", "x=false"], "twice"),
        (["--branch", "use_cache_branch=true", "--runtime", "onnxruntime"], "--branch is for TensorRT"),
    ],
)
def test_bad_flags(flags, message, tmp_path, capsys):
    onnx.save(quantized(), tmp_path / "model.onnx")
    outcome = run_mixq(capsys, "build", tmp_path / "model.onnx", "-o", tmp_path / "out", *flags)
    assert (outcome.code, message in outcome.err) == (2, True), outcome.err


def test_a_word_is_not_taken_for_true():
    with pytest.raises(MixQError, match="is True or False, not 'false'"):
        mixq_onnx.build(quantized(), branches={"use_cache_branch": "false"}, **OPTIONS)


def test_compare_gives_each_sample_to_the_engine_of_its_branch(monkeypatch):
    """Each engine is built, and ONNX Runtime then stands in for it."""
    built = []

    def stand_in(model, ranges):
        built.append(engine_runner.build_engine(model, shapes=ranges, architectures=[89], tune=False).shapes)
        return SimpleNamespace(run=lambda feed: {"y": run(model.to_proto(), [feed])[0][0]}, save_cache=lambda: None)

    monkeypatch.setattr(engine_runner, "current_gpu", lambda: None)
    monkeypatch.setattr(engine_runner, "_loaded_engine", stand_in)
    assert mixq_onnx.compare(merged_decoder(), quantized(), merged_samples() * 2, backend="trt").passed
    assert built == [{"x": ((1, 64),) * 3, "past": ((4, 64),) * 3}, {"x": ((9, 64),) * 3}]
