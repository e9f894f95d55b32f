"""`mixq quantize` as a user runs it."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from support.command import run_mixq
from support.graphs import Builder, K, N, chain, error, run, samples, save_samples

FEEDS = samples(9, 64) + samples(2, 64, seed=3)


@pytest.fixture
def mixq(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(chain(), "m.onnx")
    save_samples(tmp_path / "calib", FEEDS)
    return lambda *options: run_mixq(capsys, "quantize", "m.onnx", "-o", "q.onnx", *options)


def test_the_summary(mixq):
    done = mixq("--calib", "calib", "--outliers", "4", "--exclude", "w1")
    assert done.code == 0
    assert "Replaced 2 layers (2 w8a8): 4 outlier columns" in done.out
    assert "Skipped 1, matches --exclude: fc1" in done.out
    assert "Size: 49." in done.out
    assert "Error against the source on 4 calibration samples" in done.out
    assert "Calibrating" in done.err
    assert "POOR" not in done.err
    assert "slower than fp16" in done.err
    assert error(run(chain(), FEEDS), run("q.onnx", FEEDS)) < 0.03


def test_a_poor_result_is_written_with_a_loud_warning(mixq, tmp_path):
    b, gains = Builder(), np.ones(K, np.float32)
    weight = b.values(K, N)
    gains[0], weight[0] = 1e5, 0  # the large column rounds all others to zero, and itself counts for nothing
    b.op("MatMul", b.op("Mul", "x", b.constant(gains)), b.constant(weight), out="y")
    onnx.save(b.model({"x": ["rows", K]}, {"y": ["rows", N]}), "m.onnx")
    save_samples(tmp_path / "other", samples(9, K))
    poor = mixq("--calib", "other", "--outliers", "0")
    assert (poor.code, "POOR ACCURACY" in poor.err) == (0, True)
    assert "POOR" not in mixq("--calib", "other", "--outliers", "1").err


@pytest.mark.parametrize(
    ("options", "count"),
    [("--include fc0 --include fc2", 2), ("--include fc --exclude [01]$", 1), ("--exclude ^w0$ --dtype fp16", 2)],
)
def test_filters(mixq, options, count):
    assert f"Replaced {count} layer" in mixq("--calib", "calib", *options.split()).out


def test_a_scheme_may_be_spelled_in_capitals(mixq):
    assert "(3 w4a16)" in mixq("--scheme", "W4A16").out


def test_statistics_are_saved_and_used(mixq, tmp_path):
    assert mixq("--calib", "calib", "--save-stats", "s.npz", "--outliers", "3").code == 0
    first = (tmp_path / "q.onnx").read_bytes()
    assert "not measured" in mixq("--stats", "s.npz", "--outliers", "3").out
    assert (tmp_path / "q.onnx").read_bytes() == first


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "pass --calib"),
        ("--scheme w8a16 --samples 3", "pass --calib DATA too"),
        ("--calib calib --include attention", "--include 'attention' matches no layer of m.onnx"),
        ("--calib calib --exclude fc0 --exclude attention", "--exclude 'attention' matches no layer"),
        ("--calib calib --exclude fc", "m.onnx has no layer to quantize (matches --exclude: 3)"),
        ("--calib calib --include (", "not a regular expression"),
        ("--calib calib --outliers -1", "--outliers is a number"),
        ("--calib calib --outliers many", "--outliers is a number"),
        ("--calib calib -o m.onnx", "would overwrite the input m.onnx"),
        ("--calib calib -o calib/0.npz", "would overwrite the input"),
        ("--calib calib --save-stats ./q.onnx", "same path"),
        ("--calib nowhere", "nowhere"),
    ],
)
def test_bad_input_exits_with_2_before_calibrating(mixq, tmp_path, options, message):
    done = mixq(*options.split())
    assert done.code == 2
    assert message in done.err
    assert "Calibrating" not in done.err
    assert not (tmp_path / "q.onnx").exists()


def test_names_are_shown_as_text(mixq):
    model = chain()
    model.graph.node[0].name = "[bold]a\x1b[2J"
    onnx.save(model, "m.onnx")
    assert r"[bold]a\x1b[2J" in mixq("--calib", "calib", "--exclude", "w0").out


def test_quantizing_imports_no_gpu_library_and_no_pytorch(mixq):
    code = (
        "import sys, mixq_onnx; mixq_onnx.quantize('m.onnx', 'q.onnx', calib='calib', dtype='fp16');"
        "print({name.split('.')[0] for name in sys.modules} & {'torch', 'tensorrt', 'tensorrt_rtx', 'cuda', 'triton'})"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "set()\n"
