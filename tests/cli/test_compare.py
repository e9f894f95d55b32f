"""`mixq compare` and `mixq_onnx.compare` on models whose difference is known."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from support.command import run_mixq
from support.feeds import declared
from support.graphs import chain, samples

import mixq_onnx


def scaling(factor, element_type=TensorProto.FLOAT, shape=("batch", "width"), names=("x", "y")):
    """y = x * factor"""
    factors = helper.make_tensor("factor", element_type, [np.size(factor)], np.ravel(factor))
    values = [declared(name, shape, element_type) for name in names]
    node = helper.make_node("Mul", [names[0], "factor"], [names[1]])
    graph = helper.make_graph([node], "scaling", values[:1], values[1:], [factors])
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


FEEDS = [{"x": np.array([[1, 2, 4]], np.float32)}, {"x": np.array([[-8, 0, 1], [1, 1, 1]], np.float32)}]


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    for index, feed in enumerate(FEEDS):
        np.savez(f"data/{index}.npz", **feed)

    def command(other, *flags, source=None):
        onnx.save(source or scaling(1), "a.onnx")
        onnx.save(other, "b.onnx")
        return run_mixq(capsys, "compare", "a.onnx", "b.onnx", "--data", "data", *flags)

    return command


def test_a_close_model_passes_and_is_reported(command, tmp_path):
    outcome = command(scaling(1.01), "--json", "new/report.json")
    assert outcome.code == 0
    assert "PASSED on 2 samples" in outcome.out
    report = json.loads((tmp_path / "new/report.json").read_text())
    assert (report["version"], report["passed"], report["samples"]) == (1, True, 2)
    output = report["outputs"]["y"]
    assert (output["cosine"], output["snr_db"], output["max_error"]) == pytest.approx((1, 40, 0.08), rel=1e-4)


@pytest.mark.parametrize(
    ("factor", "flags", "cause"),
    [
        (2, [], "--min-snr"),
        ([1, -1, 1], ["--min-snr", "-99"], "--min-cosine"),
        (1.01, ["--max-error", "0.05"], "--max-error"),
        (1.1, ["--logits", "y", "--max-kl", "0.0001"], "--max-kl"),
        ([1, 1, 1.01], ["--logits", "y", "--min-top1", "0.9"], "--min-top1"),
        (np.nan, ["--min-cosine", "-1", "--min-snr", "-999"], "NaN"),
    ],
)
def test_a_missed_threshold_exits_with_1(command, tmp_path, factor, flags, cause):
    outcome = command(scaling(factor), "--json", "report.json", *flags)
    assert outcome.code == 1
    assert cause in outcome.out
    report = json.loads((tmp_path / "report.json").read_text(), parse_constant=pytest.fail)
    assert not report["passed"]
    assert cause in report["failures"][0]


@pytest.mark.parametrize(
    ("other", "flags", "cause"),
    [
        (scaling(1, names="zy"), [], "b.onnx takes 'z', but a.onnx takes 'x'"),
        (scaling(1, names="xz"), [], "b.onnx lacks the output 'y'"),
        (scaling(1, shape=(1, 3)), [], "1.npz: 'x' has shape [2, 3]"),
        (scaling([1, 1]), [], "0.npz: the models can't run this sample"),
        (scaling(1), ["--min-cosine", "99"], "--min-cosine must be"),
        (scaling(1), ["--min-cosine", "nan"], "--min-cosine must be"),
        (scaling(1), ["--max-kl", "0.1"], "--max-kl applies to none"),
        (scaling(1), ["--logits", "z"], "has no output 'z'"),
        (scaling(1), ["--window", "8"], "only to a text file"),
        (scaling(1), ["--backend", "tpu"], "tpu"),
        (scaling(1), ["--json", "a.onnx"], "would overwrite"),
        (scaling(1), ["--json", "data/0.npz"], "would overwrite"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_exits_with_2(command, other, flags, cause):
    outcome = command(other, *flags)
    assert (outcome.code, outcome.out) == (2, "")
    assert cause in outcome.err


@pytest.mark.parametrize("source_type", [TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16])
@pytest.mark.parametrize("other_type", [TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16])
def test_protos_of_any_float_type_and_a_generator(source_type, other_type, capsys):
    result = mixq_onnx.compare(scaling(1, source_type, shape=None), scaling(1.125, other_type), iter(FEEDS))
    assert result.outputs["y"].max_error == 1
    assert capsys.readouterr() == ("", "")


def test_a_4_bit_model_has_looser_defaults_and_a_flag_still_wins():
    source, feeds = chain(), samples(16, 64)
    eight, four = (mixq_onnx.quantize(source, scheme=scheme).model for scheme in ("w8a16", "w4a16"))
    usual = mixq_onnx.compare(source, eight, feeds).thresholds
    coarse = mixq_onnx.compare(source, four, feeds, min_snr=60).thresholds
    assert [(limits["min_cosine"], limits["min_snr"]) for limits in (usual, coarse)] == [(0.99, 15), (0.95, 60)]
    assert coarse["min_position_snr"] < usual["min_position_snr"]


def test_a_failed_comparison_is_false():
    assert mixq_onnx.compare(scaling(1), scaling(1), FEEDS)
    assert not mixq_onnx.compare(scaling(1), scaling(-1), FEEDS)
