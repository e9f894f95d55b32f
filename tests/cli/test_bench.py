"""`mixq bench`. No test looks at how fast anything is."""

import json

import numpy as np
import pytest
from support.command import run_mixq
from support.gpu import needs_gpu
from support.graphs import chain, samples

import mixq_onnx
from mixq_onnx.models.benchmarks.report import Row, speeds_by_band
from mixq_onnx.plugins.launch.driver import why_no_gpu


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "either a quantized model or a --suite"),
        (["model.onnx", "--suite", "linear"], "either a quantized model or a --suite"),
        (["--suite", "block", "--only", "fp8"], "--only goes with --suite linear"),
        (["missing.onnx"], "missing.onnx"),
    ],
)
def test_bad_arguments(arguments, message, capsys):
    outcome = run_mixq(capsys, "bench", *arguments)
    assert (outcome.code, message in outcome.err) == (2, True), outcome.err


@pytest.mark.skipif(not why_no_gpu(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_so(capsys):
    outcome = run_mixq(capsys, "bench", "--suite", "linear")
    assert (outcome.code, "no usable NVIDIA GPU" in outcome.err) == (2, True)


def test_a_band_is_the_geometric_mean_of_its_rows():
    rows = [Row("a", 1, 2, 3, us=1, peer_us=8), Row("a", 1, 2, 3, us=2, peer_us=4), Row("b", 1, 2, 3, us=2, peer_us=1)]
    assert speeds_by_band(rows) == {"a": pytest.approx((4, 2)), "b": pytest.approx((0.5, 0.5))}


def test_the_check_finds_one_wrong_or_unwritten_element():
    torch = pytest.importorskip("torch")
    from mixq_onnx.models.benchmarks.tensors import check

    for value in (1.5, torch.nan):
        actual = torch.ones(50, 50)
        actual[7, 9] = value
        with pytest.raises(mixq_onnx.MixQError, match="wrong result"):
            check(actual, torch.ones(50, 50), 0.03, "a layer")


@needs_gpu
def test_a_models_own_layers(tmp_path, capsys):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    model, report = tmp_path / "model.onnx", tmp_path / "report.json"
    mixq_onnx.quantize(chain(width=512, dtype=np.float16), model, calib=samples(40, 512, dtype=np.float16), outliers=8)
    assert run_mixq(capsys, "bench", model, "--json", report).code == 0
    rows = json.loads(report.read_text())["rows"]
    assert sorted((row["m"], row["n"], row["k"]) for row in rows) == [
        (m, 512, 512) for m in (1, 16, 64, 256, 2048, 8192)
    ]
    assert {row["band"] for row in rows} == {"w8a8/decode", "w8a8/batch", "w8a8/prefill"}
    assert all(row["us"] > 0 and row["peer_us"] > 0 for row in rows)
