"""The real MiniLM, downloaded from the hub."""

import subprocess
import sys

from support.command import run_mixq

import mixq_onnx
from mixq_onnx.models.catalog import CALIBRATION, EVALUATION, MINILM


def test_the_demo_keeps_the_embeddings(tmp_path, capsys):
    outcome = run_mixq(capsys, "demo", "--keep", tmp_path)
    assert outcome.code == 0
    assert "Replaced 36 layers" in outcome.out
    assert "PASSED on 32 samples" in outcome.out
    models = tmp_path / "minilm-fp16.onnx", tmp_path / "minilm-mixq.onnx"
    comparison = mixq_onnx.compare(*models, EVALUATION, tokenizer=MINILM, window=128)
    assert 0.999 <= comparison.outputs["last_hidden_state"].pooled_cosine < 0.999999
    assert comparison.quantized_bytes < comparison.source_bytes - 8e6  # 10.6 million weights lose most of a byte.


def test_the_demo_evaluates_on_other_sentences_than_it_calibrates_on():
    seen, unseen = (set(path.read_text().splitlines()) for path in (CALIBRATION, EVALUATION))
    assert len(unseen) == 32
    assert not seen & unseen


def test_the_benchmark_puts_us_beside_onnx_runtime(tmp_path):
    command = [sys.executable, "-m", "mixq_onnx.models", "accuracy", "--model", "minilm", "--folder", tmp_path]
    command += ["--calib", CALIBRATION, "--data", EVALUATION, "--rows", "per channel, 8-bit|^mixq quantize$"]
    table = [line.strip("| ").split(" | ") for line in subprocess.check_output(command, text=True).splitlines()[2:]]
    errors = {row: float(cell.split()[0]) for row, cell in table}
    bits = {row: float(cell.split()[1].strip("(")) for row, cell in table}
    assert errors["mixq quantize"] < errors["ONNX Runtime dynamic INT8"] / 5
    assert 8 <= bits["ONNX Runtime dynamic INT8"] <= bits["mixq quantize"] <= 10
