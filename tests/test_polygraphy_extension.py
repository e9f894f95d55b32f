"""The real `polygraphy run` command."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from polygraphy.json import save_json
from support.engines import why_no_engine_runs
from support.feeds import declared
from support.graphs import Builder, first_rows, info, merged_decoder, samples

import mixq_onnx

POLYGRAPHY = Path(sys.executable).with_name("polygraphy")
SAVED = ["--load-inputs", "inputs.json", "--load-outputs", "outputs.json"]


def linear(weight):
    values = [declared(name, ["rows", 64], TensorProto.FLOAT) for name in "xy"]
    node = helper.make_node("MatMul", ["x", "w"], ["y"], "layer")
    graph = helper.make_graph([node], "linear", values[:1], values[1:], [numpy_helper.from_array(weight, "w")])
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("polygraphy"), np.random.default_rng(0)
    weight = random.standard_normal((64, 64), np.float32)
    feeds = [{"x": random.standard_normal((rows, 64), np.float32)} for rows in (8, 3)]
    save_json(feeds, str(folder / "inputs.json"))
    for name, factor in (("source", 1), ("close", 1.01)):
        onnx.save(linear(weight * factor), folder / f"{name}.onnx")
    for name, factor in (("good", 1), ("wrong", 2)):
        mixq_onnx.quantize(linear(weight * factor), folder / f"{name}.onnx", calib=feeds, quantize_head=True)
    for name, scheme in (("rough8", "w8a16"), ("rough4", "w4a16")):  # Both are at about 14 dB.
        mixq_onnx.quantize(linear(weight * 1.25), folder / f"{name}.onnx", scheme=scheme, quantize_head=True)

    def run(*arguments):
        command = [POLYGRAPHY, "run", *arguments]
        return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    run("source.onnx", "--onnxrt", *SAVED[:2], "--save-outputs", "outputs.json").check_returncode()
    run.folder = folder
    return run


@pytest.mark.parametrize(
    ("arguments", "passes"),
    [
        (["good.onnx"], True),
        (["wrong.onnx"], False),
        (["rough8.onnx"], False),
        (["rough4.onnx"], True),
        (["good.onnx", "--atol", "1e-5"], False),
        (["good.onnx", "--snr-threshold", "y:80"], False),
        (["good.onnx", "--no-mixq"], False),
        (["close.onnx"], False),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_tolerances_fit_mixq_models_and_change_for_no_other(run, arguments, passes):
    result = run(*arguments, "--onnxrt", *SAVED)
    assert "Accuracy Summary" in result.stdout
    assert result.returncode == (0 if passes else 1)


def test_a_model_with_only_attention_nodes_is_recognised(run):
    b = Builder()
    heads = b.op("Transpose", b.op("Reshape", "x", b.ints([1, -1, 2, 32])), perm=[0, 2, 1, 3])
    b.op("Attention", heads, heads, heads, out="y")
    source = b.model({"x": ["rows", 64]}, {"y": [1, 2, "rows", 32]}, opset=23, ir_version=11)
    assert not mixq_onnx.quantize(source, run.folder / "attention.onnx", fuse_attention=True).layers
    script = run("attention.onnx", "--trt", *SAVED, "--gen-script", "-").stdout
    assert "mixq_onnx.load_plugins()" in script
    assert "SnrCompareFunc" in script


@pytest.mark.skipif(why_no_engine_runs() is not None, reason=why_no_engine_runs() or "")
def test_tensorrt_loads_the_engine_and_gives_the_saved_outputs(run):
    result = run("good.onnx", "--trt", *SAVED)
    assert (result.returncode, "Accuracy Summary" in result.stdout) == (0, True)


def test_tensorrt_builds_with_the_plugin_for_the_shapes_of_the_saved_inputs(run):
    """Polygraphy saves the engine before it loads it, so this much needs no GPU."""
    result = run("good.onnx", "--trt", *SAVED, "--save-engine", "good.engine")
    assert re.search(r"x \[min=.3, 64., opt=.8, 64., max=.8, 64.\]", result.stdout)
    assert b"MixQLinearW8A8" in (run.folder / "good.engine").read_bytes()

    run("good.engine", "--trt", *SAVED, "--gen-script", "script.py").check_returncode()
    script = (run.folder / "script.py").read_text()
    assert "mixq_onnx.load_plugins()" in script
    assert "SnrCompareFunc" in script


def test_a_merged_decoder_is_pointed_to_mixq_build(run):
    mixq_onnx.quantize(merged_decoder(), run.folder / "merged.onnx", scheme="w8a16", quantize_head=True)
    assert "make the engine with `mixq build`" in run("merged.onnx", "--trt", "--gen-script", "merged.py").stdout


def test_shapes_that_the_user_gives_stand(run):
    shapes = [word for end in ("min", "opt", "max") for word in (f"--trt-{end}-shapes", "x:[77,64]")]
    assert "max=[77, 64]" in run("good.onnx", "--trt", *SAVED, *shapes, "--gen-script", "-").stdout


def test_a_shape_tensor_gets_the_range_of_its_saved_values(run):
    mixq_onnx.quantize(first_rows(), run.folder / "rows.onnx", scheme="w8a16", quantize_head=True)
    save_json([*samples(9, 64, keep=[4]), *samples(9, 64, keep=[7])], str(run.folder / "rows.json"))
    script = run("rows.onnx", "--trt", "--load-inputs", "rows.json", "--gen-script", "-").stdout
    assert "'keep', min=(4,), opt=(7,), max=(7,)" in script


def test_a_model_with_int8_tables_builds(run):
    b = Builder()
    b.linear(b.op("Gather", b.weight(500, 64), "ids"), 64, 64, out="y")
    source = b.model({"ids": info("ids", [9], np.int64)}, {"y": [9, 64]})
    assert mixq_onnx.quantize(source, run.folder / "table.onnx", scheme="w8a16").tables
    run("table.onnx", "--trt", "--save-engine", "table.engine")
    assert b"MixQLinearW8A16" in (run.folder / "table.engine").read_bytes()
