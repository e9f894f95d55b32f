"""--max-kl and --min-cosine."""

import numpy as np
import onnx
import pytest
from support.command import run_mixq
from support.graphs import Builder, chain, info, samples, save_samples

import mixq_onnx
from mixq_onnx.graph.walk import opset_of

CALIB, UNSEEN = samples(100, 128, count=8), samples(100, 128, seed=2)
CALIB_FP16 = samples(100, 128, count=8, dtype=np.float16)


def uneven(dtype=np.float32, opset=17):
    """Four like layers, of which the output feels `loud` a hundred times more."""
    b, terms = Builder(dtype), []
    for index, name in enumerate(["quiet0", "loud", "quiet1", "quiet2"]):
        product = b.linear(b.op("Mul", "x", b.constant(dtype(index + 1))), 128, 128, name=name)
        terms.append(b.op("Mul", product, b.constant(dtype((1 if name == "loud" else 0.01) / (index + 1)))))
    b.linear(b.op("Sum", *terms), 128, 50, out="logits", name="head")
    return b.model({"x": ["rows", 128]}, {"logits": ["rows", 50]}, opset)


def bits(result):
    return {layer.key: int(layer.scheme[1]) for layer in result.layers}


@pytest.mark.parametrize("effort", ["normal", "high"])
@pytest.mark.parametrize("budget", [{"max_kl": 0.002}, {"min_cosine": 0.9998}, {"max_kl": 9, "min_cosine": 0.9998}])
def test_only_the_sensitive_layer_gets_eight_bits(budget, effort):
    result = mixq_onnx.quantize(uneven(), calib=CALIB, effort=effort, **budget)
    assert bits(result) == {"quiet0": 4, "loud": 8, "quiet1": 4, "quiet2": 4}
    assert (result.samples, result.held_out) == (2, True)
    assert mixq_onnx.compare(uneven(), result.model, UNSEEN, **budget).passed


def test_a_looser_budget_buys_a_smaller_model():
    source = chain(6, 128)
    results = [mixq_onnx.quantize(source, calib=CALIB, min_cosine=limit) for limit in (0.9995, 0.99, 0.5)]
    assert results[0].outputs["y5"].cosine >= 0.9995
    assert results[0].bits_per_weight > results[1].bits_per_weight > results[2].bits_per_weight
    assert results[1].outputs["y5"].cosine == pytest.approx(0.991, abs=0.001)
    assert {(layer.scheme, layer.outliers) for layer in results[2].layers} == {("w4a8", 0)}


def test_the_budget_is_judged_on_samples_that_calibration_never_saw():
    """Only the held-out sample has an outlier column. Calibration can't pick it, so activations must stay float."""
    b = Builder()
    weight = b.values(128, 128)
    weight[9] = 0
    b.op("MatMul", "x", b.constant(weight), out="y")
    source, feeds = b.model({"x": ["rows", 128]}, {"y": ["rows", 128]}), samples(50, 128, count=4)
    assert mixq_onnx.quantize(source, calib=feeds, min_cosine=0.999, outliers=1).layers[0].scheme == "w8a8"
    feeds[3]["x"][:, 9] = 1e4
    assert mixq_onnx.quantize(source, calib=feeds, min_cosine=0.999, outliers=1).layers[0].scheme == "w8a16"


def test_a_bit_spent_on_outlier_columns_is_preferred_to_float_activations():
    feeds = [{"x": feed["x"] * np.where(np.arange(256) < 4, 300, 1).astype(np.float32)} for feed in samples(50, 256)]
    b = Builder()
    weight = b.values(256, 64)
    weight[:4] /= 300
    b.op("MatMul", "x", b.constant(weight), out="y")
    source = b.model({"x": ["rows", 256]}, {"y": ["rows", 64]})
    (layer,) = mixq_onnx.quantize(source, calib=feeds, min_cosine=0.9995).layers
    assert (layer.scheme, layer.outliers) == ("w8a8", 16)


def test_a_scheme_or_a_count_narrows_the_search():
    result = mixq_onnx.quantize(uneven(), calib=CALIB, max_kl=0.002, scheme="w8a16", outliers=3)
    assert {(layer.scheme, layer.outliers) for layer in result.layers} == {("w8a16", 3)}


@pytest.mark.parametrize(("limit", "opset"), [(0.9998, 11), (0.9, 13)])
def test_the_opset_is_that_of_the_schemes_chosen(limit, opset):
    result = mixq_onnx.quantize(uneven(np.float16, 9), calib=CALIB_FP16, min_cosine=limit, include="loud")
    assert opset_of(result.model) == opset


def test_transposed_layers_in_branches_one_of_which_is_never_reached():
    b = Builder()
    weight, arms = b.weight(24, 128), {}
    for name in ("then", "else"):
        arm = b.scope()
        product = arm.op("Gemm", weight, "x", transB=1, name=name)
        arms[f"{name}_branch"] = arm.graph({}, {product: [24, "rows"]})
    b.op("If", "flag", out="y", **arms)
    source = b.model({"x": ["rows", 128], "flag": info("flag", [], bool)}, {"y": [24, "rows"]})
    result = mixq_onnx.quantize(source, calib=samples(40, 128, flag=True), min_cosine=0.9995, effort="high")
    assert {layer.key: layer.scheme for layer in result.layers} == {"then": "w8a8", "else": "w8a16"}
    assert sum(layer.shared for layer in result.layers) == 1


@pytest.fixture
def mixq(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(uneven(), "m.onnx")
    onnx.save(chain(1, 128), "encoder.onnx")
    save_samples(tmp_path / "calib", CALIB)
    return lambda line: run_mixq(capsys, "quantize", "-o", "q.onnx", *line.split())


@pytest.mark.parametrize("options", ["", "--effort high --dynamic-outliers"])
def test_the_plan_is_saved_and_replays_to_the_same_bytes(mixq, tmp_path, options):
    done = mixq(f"m.onnx --calib calib --max-kl 0.002 {options}")
    assert done.code == 0
    assert all(text in done.out for text in ("2 held-out samples", "q.onnx and q.plan.json", "The budget is met"))
    first = (tmp_path / "q.onnx").read_bytes()
    assert mixq("m.onnx --calib calib --plan q.plan.json").code == 0
    assert (tmp_path / "q.onnx").read_bytes() == first


def test_a_budget_that_cannot_be_met_exits_with_1_and_writes_nothing(mixq, tmp_path):
    (tmp_path / "q.onnx").write_text("old")
    done = mixq("m.onnx --calib calib --max-kl 1e-9")
    assert done.code == 1
    assert "--max-kl 1e-09 can't be met" in done.err
    assert "cost most: 'loud'" in done.err
    assert (tmp_path / "q.onnx").read_text() == "old"
    assert not (tmp_path / "q.plan.json").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m.onnx --calib calib --max-kl 0", "--max-kl is a number above 0"),
        ("m.onnx --calib calib --max-kl nan", "--max-kl is a number above 0"),
        ("m.onnx --calib calib --min-cosine 99.9", "--min-cosine is a number between 0 and 1"),
        ("m.onnx --calib calib --max-kl 0.1 --samples 1", "needs 2 or more"),
        ("m.onnx --max-kl 0.1", "pass --calib"),
        ("m.onnx --scheme w8a16 --effort high", "pass --calib"),
        ("m.onnx --calib calib --stats s.npz --effort high", "--stats can't stand in"),
        ("m.onnx --calib calib --max-kl 0.1 --save-plan q.onnx", "same path"),
        ("encoder.onnx --calib calib --max-kl 0.1", "use --min-cosine"),
    ],
)
def test_bad_input_exits_with_2_before_calibrating(mixq, line, message):
    done = mixq(line)
    assert (done.code, "Calibrating" in done.err) == (2, False)
    assert message in done.err
