"""Engines from TensorRT's real parser and builder."""

import json
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support.command import run_mixq
from support.engines import why_no_engine_runs
from support.graphs import BF16, Builder, chain, first_rows, info, samples
from support.layers import node_model
from support.mixtures import moe_model

import mixq_onnx
from mixq_onnx import MixQError
from mixq_onnx.models.catalog import CALIBRATION, MINILM, write_model
from mixq_onnx.ops import SCHEMES, Linear
from mixq_onnx.plugins.launch import checks
from mixq_onnx.plugins.launch.cases import random_case
from mixq_onnx.plugins.launch.driver import why_no_gpu
from mixq_onnx.plugins.tensorrt import builder, library, native

pytest.importorskip("tensorrt_rtx")

SHAPE = "x:1x1x64:2x8x64:2x50x64"


@pytest.fixture(autouse=True)
def python_plugin(monkeypatch):
    """Hide any headers that this machine has. test_native_plugin.py uses them."""
    monkeypatch.delenv(native.VARIABLE, raising=False)
    monkeypatch.setattr(native, "_SYSTEM_FOLDERS", ())


def layer(scheme="w8a8", dtype=np.float16, dynamic=False, outliers=8):
    case = random_case(Linear(scheme, dynamic=dynamic), 64, 64, outliers, dtype)
    return node_model(case.op, case.packed)


def build(model, **options):
    return mixq_onnx.build(model, **{"shapes": SHAPE, "architectures": [89], "tune": False, **options})


def mixq_nodes(path):
    return sum(node.op_type.startswith("MixQ") for node in onnx.load(path).graph.node)


def test_minilm_from_the_command_line_in_a_new_process(tmp_path):
    """Where the parser would abort for want of a library's short name."""
    source, model, engine, summary = (tmp_path / name for name in ("s.onnx", "q.onnx", "q.engine", "q.json"))
    write_model("minilm", source, dtype="fp16")
    mixq_onnx.quantize(source, model, calib=CALIBRATION, tokenizer=MINILM, samples=4)
    command = [sys.executable, "-c", "from mixq_onnx.cli.main import main; main()", "build", model, "-o", engine]
    subprocess.run([*command, "--shape", "input_ids:1x2:4x128:8x256", "--arch", "89", "--json", summary], check=True)
    described = json.loads(summary.read_text())
    assert described["plugin_layers"] == mixq_nodes(model) == 24
    assert described["bytes"] == engine.stat().st_size < source.stat().st_size
    assert described["shapes"]["attention_mask"] == [[1, 2], [4, 128], [8, 256]]


@pytest.mark.parametrize(("scheme", "outliers"), [("w8a8", 8), ("w4a16", 0)])
def test_a_mixture_of_experts_is_one_plugin_layer(scheme, outliers):
    quantized = mixq_onnx.quantize(
        moe_model(dtype=np.float16), calib=samples(2, 40, 64, dtype=np.float16), scheme=scheme, outliers=outliers
    )
    assert build(quantized.model).plugin_layers == 2


def test_gpt2(tmp_path):
    source, model = tmp_path / "source.onnx", tmp_path / "quantized.onnx"
    write_model("gpt2", source, dtype="fp16", exporter="torchscript")
    mixq_onnx.quantize(source, model, calib=CALIBRATION, tokenizer="openai-community/gpt2", samples=2)
    assert build(model, shapes={"input_ids": [(1, 1), (1, 16), (1, 32)]}).plugin_layers == mixq_nodes(model) == 49


@pytest.mark.parametrize(
    ("scheme", "dtype", "dynamic"),
    [*((scheme, np.float16, False) for scheme in SCHEMES), ("w8a8", np.float32, False), ("w4a8", BF16, True)],
)
def test_every_scheme_and_type(scheme, dtype, dynamic):
    assert build(layer(scheme, dtype, dynamic)).plugin_layers == 1


@pytest.mark.skipif(not why_no_gpu(), reason="with a GPU, that GPU is the default")
def test_without_a_gpu_kernels_are_made_for_all_that_tensorrt_rtx_runs_on():
    built = [build(layer(scheme), shapes="x:1x1x64:1x1x64:1x2x64", architectures=[]) for scheme in ("w8a8", "fp8")]
    assert [engine.architectures for engine in built] == [(80, 89, 120, 121), (89, 120, 121)]


def test_without_headers_the_command_says_that_it_used_the_python_plugin(tmp_path, capsys):
    onnx.save(layer(), tmp_path / "model.onnx")
    outcome = run_mixq(
        capsys, "build", tmp_path / "model.onnx", "-o", f"{tmp_path}/new/", "--shape", SHAPE, "--arch", "89"
    )
    assert "uses the Python plugin" in outcome.out
    assert [file.name for file in (tmp_path / "new").iterdir()] == ["model.engine"]
    with pytest.raises(MixQError, match=r"has no NvInferRuntime\.h"):
        build(layer(), tensorrt_include=tmp_path)


def test_the_builder_gets_the_named_gpus_and_the_flag_that_capture_needs(monkeypatch):
    configs, make, trt = [], builder._config, library.module()
    monkeypatch.setattr(builder, "_config", lambda *given: configs.append((make(*given), given)) or configs[-1][0])
    build(layer(), architectures=[89, 86])
    config = configs[0][0]
    assert [config.get_compute_capability(i).name for i in range(config.num_compute_capabilities)] == ["SM86", "SM89"]
    assert config.get_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)
    with pytest.raises(MixQError, match="TensorRT-RTX can't build for sm_90"):
        build(layer(), architectures=[90])


def test_tensors_of_another_type_than_the_nodes_are_refused():
    model = layer()
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    with pytest.raises(MixQError, match="the x of 'fc' must be float16, not FLOAT"):
        build(model)


def test_a_layer_with_no_outliers_adds_no_kernel_to_the_plan():
    plans = [bytes(build(layer(outliers=outliers)).serialized) for outliers in (0, 8)]
    assert plans[0].count(b"__myl_") == plans[1].count(b"__myl_")


def test_fp8_is_refused_for_a_gpu_without_it():
    with pytest.raises(MixQError, match="sm_86 has no FP8"):
        build(layer("fp8"), architectures=[86])


def test_a_node_that_falls_back_to_its_function_fails_the_build(tmp_path, monkeypatch):
    model, engine = layer("w4a16"), tmp_path / "old.engine"
    engine.write_bytes(b"old")
    attributes = model.graph.node[0].attribute
    next(attribute for attribute in attributes if attribute.name == "plugin_namespace").s = b"elsewhere"
    with pytest.raises(MixQError, match="plugin_namespace"):
        build(model)
    monkeypatch.setattr(checks, "NAMESPACE", "elsewhere")
    monkeypatch.setattr(builder, "NAMESPACE", "elsewhere")
    del model.functions[0].node[:]  # for a body that TensorRT can parse
    model.functions[0].node.append(onnx.helper.make_node("Relu", ["x"], model.functions[0].output))
    with pytest.raises(MixQError, match="'fc' fell back"):
        build(model, output=engine)
    assert engine.read_bytes() == b"old"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("outlier_index", np.full(8, 64, np.int32), "not among its 64 columns"),
        ("weight", np.zeros((64, 32), np.int8), r"its weight should be int8 \[64, 64\]"),
        ("scale", np.ones(64, np.float16), "its scale should be float32"),
    ],
)
def test_tensors_that_would_lead_a_kernel_astray_are_refused(name, value, message):
    model = layer()
    next(tensor for tensor in model.graph.initializer if tensor.name == name).CopyFrom(
        numpy_helper.from_array(value, name)
    )
    with pytest.raises(MixQError, match=message):
        build(model)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "needs --shape x:MIN:OPT:MAX"),
        (["--shape", "x:1x1x64:2x8x64"], "is not NAME:MIN:OPT:MAX"),
        (["--shape", "y:1:1:1"], "has no input 'y'. Its inputs are 'x'"),
        (["--shape", "x:1x64:2x64:4x64"], "but it is batchxrowsx64"),
        (["--shape", "x:1x1x64:2x9x64:2x8x64"], "MIN <= OPT <= MAX"),
        (["--shape", SHAPE, "--shape", SHAPE], "twice"),
        (["--shape", SHAPE, "--arch", "75"], "sm_80"),
        (["--shape", SHAPE, "--arch", "1234"], "sm_1234"),
        (["--shape", SHAPE, "--json", "out.engine"], "same file"),
        (["--shape", SHAPE, "-o", "model.onnx"], "model.onnx"),
    ],
)
def test_bad_arguments(arguments, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(layer(), "model.onnx")
    outcome = run_mixq(capsys, "build", "model.onnx", "-o", "out.engine", *arguments)
    assert (outcome.code, message in outcome.err) == (2, True), outcome.err
    assert [path.name for path in tmp_path.iterdir()] == ["model.onnx"]


def test_a_model_that_is_not_quantized_is_refused():
    with pytest.raises(MixQError, match="no MixQ nodes"):
        build(chain(), shapes="x:1x64:1x64:1x64")


def weight_only(source):
    return mixq_onnx.quantize(source, scheme="w8a16", quantize_head=True).model


def test_a_shape_tensor_gets_its_values():
    model, rows = weight_only(first_rows()), "x:16x64:16x64:32x64"
    assert build(model, shapes=[rows, "keep:1:8:16"]).shapes["keep"] == ((1,), (8,), (16,))
    assert build(model, shapes={"x": [(16, 64)] * 3, "keep": (-8, -2, -1)}).shapes["keep"] == ((-8,), (-2,), (-1,))
    for values, message in (("1x1:2x2:3x3", "needs 1 of them"), ("9:8:16", "MIN <= OPT <= MAX")):
        with pytest.raises(MixQError, match=message):
            build(model, shapes=[rows, f"keep:{values}"])


def test_all_missing_ranges_are_asked_for_at_once():
    b = Builder()
    rows = b.op("Concat", b.op("Add", "x", "same"), "other", b.op("Gather", "x", "index"), axis=0)
    b.linear(b.op("Tile", rows, "repeats"), 64, 64, out="y")
    inputs = {"x": ["rows", 64], "same": ["rows", 64], "other": [None, 64]}
    inputs |= {name: info(name, [2], np.int64) for name in ("repeats", "index")}
    with pytest.raises(MixQError) as refusal:
        build(weight_only(b.model(inputs, {"y": [None, 64]})), shapes=())
    assert re.findall(r"--shape (\w+):", str(refusal.value)) == ["x", "other", "repeats"]


def test_a_default_is_a_constant_unless_a_range_names_it(monkeypatch):
    counts, check = [], builder._check_plugins
    monkeypatch.setattr(builder, "_check_plugins", lambda *given: counts.append(given[1].num_inputs) or check(*given))
    b = Builder()
    b.linear(b.op("Mul", "x", b.constant(np.float32(1), "strength")), 64, 64, out="y")
    model, rows = weight_only(b.model({"x": ["rows", 64], "strength": []}, {"y": ["rows", 64]})), "x:1x64:1x64:2x64"
    constant, kept = build(model, shapes=rows), build(model, shapes=[rows, "strength:1:1:1"])
    assert ("'strength' as a constant" in constant.notes[0], kept.notes) == (True, ())
    assert counts == [1, 2]


@pytest.mark.skipif(why_no_engine_runs() is not None, reason=why_no_engine_runs() or "")
def test_an_engine_gives_the_source_models_answers():
    source = chain(dtype=np.float16)
    quantized = mixq_onnx.quantize(source, calib=samples(40, 64, dtype=np.float16)).model
    unseen = [*samples(3, 64, dtype=np.float16, seed=2), *samples(70, 64, dtype=np.float16, seed=3)]
    (output,) = mixq_onnx.compare(source, quantized, unseen, backend="trt").outputs.values()
    assert output.cosine >= 0.999
