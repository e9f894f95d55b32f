"""Files that release 0.1.0 wrote, in the folder of that name. They are never made again.

All but the decoder come from encoder.onnx, one block of width 64 with random weights, calibrated on
encoder-calibration.npz. encoder-answers.npz has what each result gave for encoder-feed.npz in stock ONNX Runtime.

model-v2.onnx         --outliers 4 --remove-padding, which also saved statistics-v2.stats
built-v1/             that model built for ONNX Runtime and sm_90, less its op library. built-v1.json is the summary.
built-decoder-v1/     a w4a8 block with a KV cache, built likewise. built-decoder-v1.npz has its inputs and outputs.
plan-v2-*.json        4-bit plans at high effort, with "refined_rounding" true and false
compare-v1.json       the report on model-v2.onnx, with --layers
bench-v1.json         the times of encoder.onnx and model-v2.onnx
"""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from support.command import run_mixq
from support.gpu import needs_gpu, skip_unless
from support.graphs import op_types, run
from support.layers import relative_error

import mixq_onnx
from mixq_onnx.execution import cuda, folder
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.models.benchmarks import pair
from mixq_onnx.passes import order
from mixq_onnx.passes.base import Outcome
from mixq_onnx.plugins.launch.checks import checked_nodes

HERE = Path(__file__).with_name("0.1.0")
SOURCE, MODEL = HERE / "encoder.onnx", HERE / "model-v2.onnx"
CALIBRATION, FEED, ANSWERS = (
    dict(np.load(HERE / f"encoder-{name}.npz")) for name in ("calibration", "feed", "answers")
)
DECODER = dict(np.load(HERE / "built-decoder-v1.npz"))
LAYERS = ["", "", "_AddLayerNormEmitsTransformed", "_ReluResidual"]
OPS = {
    "model-v2.onnx": ["MixQAttentionVarlen", *(f"MixQLinearW8A8Rotated{suffix}" for suffix in LAYERS)],
    "built-v1/model.onnx": ["MixQAttentionVarlen", *(f"MixQLinearW8A8Rotated{suffix}Counted" for suffix in LAYERS)],
    "built-decoder-v1/model.onnx": [
        "MixQAttentionCachedRotary",
        *(f"MixQLinearW4A8{suffix}" for suffix in ["", "_AddRmsNormEmitsSum", "_AddRmsNormEmitsSum", "_SwiGlu"]),
    ],
}


def error(output, expected):
    """Return the relative error at the positions that are not padding."""
    real = FEED["attention_mask"] == 1
    return relative_error(output[real], expected[real].astype(float))


def answer(model):
    return run(model, [FEED])[0][0]


def stored_tensors(model):
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def assert_has(today, then):
    """Check that a report still has every field of an earlier one, with its value."""
    if isinstance(then, dict):
        for name, value in then.items():
            assert_has(today[name], value)
    elif isinstance(then, list):
        for values in zip(today, then, strict=True):
            assert_has(*values)
    else:  # Errors move a little, since a run on the CPU now rounds each fp16 value.
        assert today == (pytest.approx(then, rel=0.2) if isinstance(then, float) else then)


@pytest.mark.parametrize("name", OPS)
def test_the_kernels_take_every_node(name):
    nodes = checked_nodes(prepare(load_model(HERE / name)))
    assert sorted(node.op.name for _, node in nodes) == sorted(OPS[name])


@pytest.mark.parametrize("name", ["model-v2.onnx", "built-v1/model.onnx"])
@pytest.mark.parametrize("functions", ["stored", "today's"])
def test_a_model_gives_its_answers(name, functions):
    model = with_todays_functions(HERE / name) if functions == "today's" else HERE / name
    assert error(answer(model), ANSWERS[name.split("/")[0].removesuffix(".onnx")]) < 0.005


@pytest.mark.parametrize("functions", ["stored", "today's"])
def test_the_decoder_gives_its_answers_and_its_cache(functions):
    path = HERE / "built-decoder-v1/model.onnx"
    model = with_todays_functions(path) if functions == "today's" else onnx.load(path)
    (outputs,) = run(model, [{value.name: DECODER[value.name] for value in model.graph.input}])
    for value, actual in zip(model.graph.output, outputs, strict=True):
        assert relative_error(actual, DECODER[value.name].astype(float)) < 0.005, value.name


def with_todays_functions(path):
    """Return the model with each op defined as it is now, which is what the kernels are tested against."""
    model = onnx.load(path)
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    ops = {node.op for _, node in checked_nodes(prepare(load_model(path)))}
    del model.functions[:]
    model.functions.extend(op.function(opset) for op in ops)
    return model


@needs_gpu
@pytest.mark.parametrize("name", ["model-v2.onnx", "built-v1"])
def test_the_kernels_give_those_answers(name):
    (output,) = mixq_onnx.session(HERE / name).run(None, FEED)
    assert error(output, ANSWERS[name.removesuffix(".onnx")]) < 0.02


@needs_gpu
def test_the_kernels_run_the_decoder():
    skip_unless(90, exactly=True)
    session = mixq_onnx.session(HERE / "built-decoder-v1")
    outputs = session.run(None, {value.name: DECODER[value.name] for value in session.get_inputs()})
    for value, actual in zip(session.get_outputs(), outputs, strict=True):
        assert relative_error(actual, DECODER[value.name].astype(float)) < 0.03, value.name


def test_the_model_builds_into_an_engine():
    pytest.importorskip("tensorrt_rtx")
    engine = mixq_onnx.build(MODEL, shapes=["input_ids:1x1:2x8:4x16"], architectures=[89], tune=False)
    assert engine.plugin_layers == len(OPS[MODEL.name])


def test_a_new_build_replaces_the_built_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(HERE / "built-v1", "built-v1")
    for name, content in {"built-v1/libmixq_ops.so": b"earlier", "library": b"new"}.items():
        Path(name).write_bytes(content)
    monkeypatch.setattr(folder, "op_library", lambda *_, **__: Path("library"))
    monkeypatch.setattr(folder.Targets, "choices", lambda *_: {})
    monkeypatch.setattr(order, "take_ends", Outcome)  # That release had no such kernels.
    today = mixq_onnx.build(MODEL, "built-v1", runtime="onnxruntime", architectures=[90], tune=False).to_dict()
    then = json.loads((HERE / "built-v1.json").read_text())
    assert {*map(Path, then.pop("files"))} <= {*map(Path, today["files"])}
    assert_has(today, then)
    assert Path("built-v1/libmixq_ops.so").read_bytes() == b"new"
    assert sorted(op_types(load_model("built-v1/model.onnx").proto)) == sorted(
        op_types(onnx.load(HERE / "built-v1/model.onnx"))
    )
    assert error(answer("built-v1/model.onnx"), ANSWERS["built-v1"]) < 0.005


def test_the_statistics_give_a_model_as_exact_with_no_data():
    result = mixq_onnx.quantize(SOURCE, stats=HERE / "statistics-v2.stats", outliers=4, remove_padding=True)
    today, then = stored_tensors(result.model), stored_tensors(onnx.load(MODEL))
    assert len(result.tables) == 1
    for name in [name for name, array in then.items() if array.size > 4]:  # The rest are shapes and scalars.
        assert (today[name].shape, today[name].dtype) == (then[name].shape, then[name].dtype), name
    exact = answer(SOURCE)
    assert error(answer(result.model), exact) < 1.1 * error(answer(MODEL), exact)


@pytest.mark.parametrize("name", ["plan-v2-refined", "plan-v2-unrefined"])
def test_a_plan_is_replayed_whole_and_as_exactly(name, tmp_path):
    path = HERE / f"{name}.json"
    result = mixq_onnx.quantize(SOURCE, calib=[CALIBRATION], plan=path, save_plan=tmp_path / "again.json")
    today, then = json.loads(result.plan.read_text()), json.loads(path.read_text())
    del then["refined_rounding"]
    assert today == then | {"version": today["version"], "mixq_version": mixq_onnx.__version__}
    assert len(result.tables) == then["int8_embeddings"]
    exact, output = answer(SOURCE), answer(result.model)
    assert error(output, exact) < 1.1 * error(ANSWERS[name], exact)


def test_a_comparison_reports_all_that_it_did(monkeypatch):
    monkeypatch.chdir(HERE)
    comparison = mixq_onnx.compare(SOURCE.name, MODEL.name, "encoder-feed.npz", layers=True)
    assert_has(json.loads(json.dumps(comparison.to_dict())), json.loads(Path("compare-v1.json").read_text()))


def test_a_benchmark_reports_all_that_it_did(capsys, monkeypatch, tmp_path):
    """Times can't be repeated, so the recorded ones stand in for the GPU's."""
    then = json.loads((HERE / "bench-v1.json").read_text())
    measurements = iter(pair.Measurement(**then[name]) for name in ("source", "quantized"))
    monkeypatch.setattr(pair, "measure", lambda *_: next(measurements))
    monkeypatch.setattr(cuda, "usable_gpu", lambda: SimpleNamespace(name=then["device"]))
    data, report = HERE / "encoder-feed.npz", tmp_path / "bench.json"
    assert run_mixq(capsys, "bench", SOURCE, MODEL, "--data", data, "--json", report).code == 0
    assert_has(json.loads(report.read_text()), then)
