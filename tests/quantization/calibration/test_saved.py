"""Saving statistics and using them again."""

import json
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper
from support.graphs import Builder, chain, samples

import mixq_onnx
from mixq_onnx import MixQError

FEEDS = samples(9, 64)


@pytest.fixture
def stats(tmp_path):
    mixq_onnx.quantize(chain(), calib=FEEDS, include="fc0", save_stats=tmp_path / "stats")
    return tmp_path / "stats"


@pytest.mark.parametrize("options", [{"outliers": 5}, {"outliers": 3, "exclude": "fc0"}, {"dtype": "fp16"}])
def test_saved_statistics_give_the_same_model_under_any_options(stats, options):
    reused = mixq_onnx.quantize(chain(), stats=stats, **options)
    assert reused.model == mixq_onnx.quantize(chain(), calib=FEEDS, **options).model
    assert (reused.samples, reused.outputs) == (0, {})


def test_with_saved_statistics_samples_only_measure_the_error(stats):
    result = mixq_onnx.quantize(chain(), stats=stats, calib=samples(9, 64, seed=5), outliers=5)
    assert result.model == mixq_onnx.quantize(chain(), calib=FEEDS, outliers=5).model
    assert 30 < result.outputs["y2"].snr_db < 60


def test_a_file_of_version_1_is_still_read():
    """It was saved from `sines()` and samples whose columns 3 and 11 are 50 times larger than the rest."""
    result = mixq_onnx.quantize(sines(), stats=Path(__file__).with_name("version-1.stats"), outliers=2)
    (index,) = (tensor for tensor in result.model.graph.initializer if "outlier_index" in tensor.name)
    assert numpy_helper.to_array(index).tolist() == [3, 11]


def sines():
    b = Builder()
    b.op(
        "MatMul", "x", b.constant(np.sin(np.arange(128)).round(2).reshape(16, 8).astype(np.float32)), name="fc", out="y"
    )
    return b.model({"x": ["rows", 16]}, {"y": ["rows", 8]})


def test_the_file_is_the_same_every_time(stats, tmp_path, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 2e9)
    mixq_onnx.quantize(chain(), calib=FEEDS, save_stats=tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == stats.read_bytes()


@pytest.mark.parametrize("other", [{"seed": 1}, {"layers": 2}, {"width": 32}])
def test_another_models_statistics_are_refused(stats, other):
    with pytest.raises(MixQError, match="another model"):
        mixq_onnx.quantize(chain(**other), stats=stats)


def rewritten(stats, header=None, **arrays):
    found = dict(np.load(stats))
    found["header"] = np.frombuffer(
        json.dumps(json.loads(found["header"].tobytes()) | (header or {})).encode(), np.uint8
    )
    with stats.open("wb") as file:
        np.savez(file, **found | arrays)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: rewritten(path, {"version": 4}), "version 4, newer than 3"),
        (lambda path: rewritten(path, {"layers": 3}), "damaged"),
        (lambda path: rewritten(path, peak=np.full(192, np.nan)), "damaged"),
        (lambda path: rewritten(path, peak=np.array([{}])), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "damaged"),
        (lambda path: path.unlink(), "No such file"),
    ],
)
def test_a_newer_or_damaged_file_is_refused(stats, damage, cause):
    damage(stats)
    with pytest.raises(MixQError, match=cause) as error:
        mixq_onnx.quantize(chain(), stats=stats)
    assert str(stats) in str(error.value)
