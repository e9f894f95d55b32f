"""Engines of a merged decoder, whose layers are inside an If."""

import json
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support.attention_cases import attention_case
from support.command import run_mixq
from support.flows import in_control_flow
from support.graphs import Builder, error, info, merged_decoder, merged_samples, op_types, run, samples
from support.native import default_choices

import mixq_onnx
from mixq_onnx import MixQError
from mixq_onnx.execution import engine_runner
from mixq_onnx.graph.branches import switches, take_branches
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.ops import NAMESPACE, Linear
from mixq_onnx.ops.attention import Attention
from mixq_onnx.ops.fusion import Fusion
from mixq_onnx.ops.prologues import LAYER_NORM
from mixq_onnx.plugins.launch.cases import random_case
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.tensorrt import builder, library
from mixq_onnx.plugins.tensorrt.flat_outputs import flatten_if_outputs
from mixq_onnx.plugins.tensorrt.scratch import SCRATCH_VERSION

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


@pytest.fixture(params=["python", "c++"])
def plugin(request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(builder, "find_headers", lambda *_: None)
    elif not builder.find_headers():
        pytest.skip("TensorRT's headers are not here")
    return request.param


def test_both_branches_build_into_one_engine(plugin):
    engine = mixq_onnx.build(quantized(), **OPTIONS)
    assert (engine.plugin, engine.plugin_layers, list(engine.shapes)) == (plugin, 2, ["x", "past"])


def with_a_cache():
    """Return a quantized If that gives a layer's result as two heads, appended to `past` in one branch."""
    top, shape = Builder(), ["batch", 2, "all", 32]
    weight, cached, plain = top.weight(64, 64), top.scope(), top.scope()

    def heads(b, **options):
        split = b.op("Reshape", b.op("MatMul", "x", weight), b.ints([0, 0, 2, 32]))
        return b.op("Transpose", split, perm=[0, 2, 1, 3], **options)

    cached.op("Concat", "past", heads(cached), axis=2, out="y")
    heads(plain, out="y")
    then_branch, else_branch = (b.graph({}, {"y": shape}) for b in (cached, plain))
    top.op("If", "cached", then_branch=then_branch, else_branch=else_branch, out="y")
    inputs = {"x": ["batch", "new", 64], "past": ["batch", 2, "seen", 32], "cached": info("cached", [1], bool)}
    return mixq_onnx.quantize(top.model(inputs, {"y": shape}), scheme="w8a16", quantize_head=True).model


def test_an_output_whose_shape_depends_on_the_branch_builds(plugin):
    shapes = ["x:1x1x64:1x8x64:4x64x64", "past:1x2x0x32:1x2x0x32:4x2x64x32"]
    assert mixq_onnx.build(with_a_cache(), **OPTIONS | {"shapes": shapes}).plugin_layers == 2


def test_passing_outputs_through_the_if_as_vectors_changes_no_answer():
    source = with_a_cache()
    flatten_if_outputs(editor := Editor(prepare(load_model(source))))
    flat = editor.settle()
    assert [len(node.output) for node in flat.proto.graph.node if node.op_type == "If"] == [5]
    past = np.ones((3, 2, 4, 32), np.float32)
    feeds = [samples(3, 5, 64, past=past, cached=[cached])[0] for cached in (True, False)]
    assert error(run(source, feeds), run(flat.to_proto(), feeds)) == 0


def test_a_loop_builds(plugin):
    model = in_control_flow(random_case(Linear("w8a8"), 64, 64, 8))
    assert mixq_onnx.build(model, **OPTIONS | {"shapes": "x:1x1x64:2x8x64:4x50x64"}).plugin_layers == 2


def linear_case(*rows):
    case = random_case(Linear("w8a8", Fusion(LAYER_NORM, True, "sum")), 64, 128, 8)
    return LinearNode.packed(case.op, case.packed), case.packed.arrays | case.feed(*rows)


@pytest.mark.parametrize(
    "case",
    [
        lambda: linear_case(1, 3),
        lambda: linear_case(5, 70),
        lambda: attention_case(Attention("separate", "bias"), 2, 1, 2000),
        lambda: attention_case(Attention("packed", "lengths"), 2, 9, 9),
    ],
    ids=["few rows", "many rows", "split keys", "no workspace"],
)
def test_tensorrt_makes_the_scratch_output_as_large_as_the_workspace(case, plugin):
    (node, arrays), trt, namespace = case(), library.load_plugins(), NAMESPACE
    if plugin == "c++":
        path, namespace = builder.plugin_library(default_choices([node], 89), builder.find_headers())
        trt.get_plugin_registry().load_library(str(path))
    options = {name: getattr(node.spec, name) for name in ("dtype", *node.op.options)}
    options |= {"plugin_version": SCRATCH_VERSION, "plugin_namespace": namespace}
    b = Builder()
    b.op(node.op.name, *node.op.inputs, out=[*node.op.outputs, "scratch"], **options)
    inputs = {name: info(name, arrays[name].shape, arrays[name].dtype) for name in node.op.inputs}
    model = b.model(inputs, {"scratch": info("scratch", [None], np.int32)})
    maker = trt.Builder(library.log())
    network = maker.create_network(0)
    assert trt.OnnxParser(network, library.log()).parse(model.SerializeToString())
    scratch = network.get_output(0)
    needed = node.workspace_bytes(node.size({name: array.shape for name, array in arrays.items()}))
    assert (scratch.dtype, tuple(scratch.shape)) == (trt.int32, (max(needed // 4, 1),))


def test_a_switch_with_a_default_takes_that_branch_unless_the_other_is_named():
    model = quantized()
    model.graph.initializer.append(numpy_helper.from_array(np.array([False]), "use_cache_branch"))
    default, named = (mixq_onnx.build(model, branches=each, **OPTIONS) for each in ({}, {"use_cache_branch": True}))
    assert (list(default.shapes), list(named.shapes), named.notes) == (["x"], ["x", "past"], ())
    assert "default of 'use_cache_branch' as a constant" in default.notes[1]


def test_a_refusal_inside_an_if_names_the_flag(monkeypatch):
    monkeypatch.setattr(builder, "copy_for_each_scope", lambda *_: None)  # so that TensorRT refuses the shared weight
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
