"""The parts of `mixq bench --suite model`. No test looks at how fast anything is."""

import json
import os
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from support.command import run_mixq
from support.gpu import needs_gpu

from mixq_onnx import MixQError
from mixq_onnx.models.architectures import ARCHITECTURES, Architecture, Case
from mixq_onnx.models.benchmarks.contenders import Times, sum_by_kernel, time_plain_runs
from mixq_onnx.models.benchmarks.crew import Results
from mixq_onnx.models.benchmarks.model import DEFAULT, FLEX, PEER, add_rows
from mixq_onnx.models.benchmarks.sessions import Timing
from mixq_onnx.models.benchmarks.worker import Worker

CASE, BERT = Case(2, 10, uneven=True), ARCHITECTURES["bert-base"]


@pytest.mark.parametrize(
    ("work", "seconds", "cause"),
    [
        (partial(int, "x"), 60, "ValueError: invalid literal"),
        (partial(os._exit, 7), 60, "ended with code 7"),
        (partial(time.sleep, 60), 0.1, "ran out of time"),
    ],
)
def test_a_worker_says_why_it_failed(work, seconds, cause):
    with pytest.raises(MixQError, match=cause):
        Worker(work, {}).call("__call__", time.monotonic() + seconds)


def test_a_worker_has_its_own_environment():
    worker = Worker(partial(os.getenv, "MIXQ_TEST"), {"MIXQ_TEST": "set"})
    assert (worker.call("__call__"), os.getenv("MIXQ_TEST")) == ("set", None)
    worker.close()


def results_for(**times_and_answers):
    names, results = {"ours": DEFAULT, "peer": PEER, "flex": FLEX}, Results()
    measured = {names[who]: {CASE: Times(Timing(99, us, y), None)} for who, (us, y) in times_and_answers.items()}
    add_rows(results, "bert", BERT, measured, {})
    return results


def test_a_row_has_the_fastest_peer_and_only_real_tokens_must_agree():
    right = np.ones((2, 10, 4))
    ours = np.where(BERT.feed(CASE)["attention_mask"][..., None], right, np.nan)
    results = results_for(ours=(2, ours), peer=(8, right), flex=(6, right))
    (row,) = results.rows
    assert (row.band, row.speed, row.findings["peer"], results.failures) == ("bert/2x10-uneven", 3, FLEX, {})
    ours[1, 0] = -1
    assert "wrong" in results_for(ours=(2, ours), peer=(8, right)).failures[row.band]
    assert "no peer" in results_for(ours=(2, right)).failures[row.band]


def test_plain_runs_repeat_the_first_shape_and_then_never_repeat_one():
    lengths, inputs = [], [SimpleNamespace(name="input_ids")]
    session = SimpleNamespace(get_inputs=lambda: inputs, run=lambda _, feed: lengths.append(feed["input_ids"].shape[1]))
    assert all(time_plain_runs(session, BERT))
    half = len(lengths) // 2
    assert lengths == [128] * half + [*range(127, 127 - half, -1)]


def test_a_profile_joins_the_instances_of_a_template():
    run = [("void cuda::Gather<half>(int)", 1), ("product", 5), ("void cuda::Gather<int>(int)", 2)]
    kernels = [{"name": "product", "launches": 1, "us": 5}, {"name": "Gather", "launches": 2, "us": 3}]
    assert sum_by_kernel(2 * run, 2) == {"launches": 3, "kernels": kernels}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_every_architecture_can_be_made_and_cut_short(name):
    torch = pytest.importorskip("torch")
    with torch.device("meta"):
        one, two = (ARCHITECTURES[name].with_layers(layers).construct() for layers in (1, 2))
    assert one.num_parameters() < two.num_parameters() or name == "flux-blocks"
    assert any(ARCHITECTURES[name].width in weight.shape for weight in one.parameters())


@needs_gpu
def test_the_suite_keeps_one_model_when_another_fails(tmp_path, capsys, monkeypatch):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs PyTorch with CUDA")
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    monkeypatch.setitem(ARCHITECTURES, "small", Architecture("BertModel", 128, sizes, (CASE,)))
    monkeypatch.setitem(ARCHITECTURES, "broken", Architecture("NoSuchModel", 128))
    flags = "--only", "small", "--only", "broken", "--profile", "--json", tmp_path / "report.json"
    outcome = run_mixq(capsys, "bench", "--suite", "model", *flags)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (outcome.code, {what.partition(",")[0] for what in report["failures"]}) == (1, {"broken"}), outcome.err
    assert [row["band"] for row in report["rows"]] == ["small/2x10-uneven", "small/2x10-uneven/remove-padding"]
    assert all(row["us"] > 0 and row["peer_us"] > 0 and row["launches"] > 0 for row in report["rows"])
