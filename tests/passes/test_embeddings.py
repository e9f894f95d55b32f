"""Embedding tables in INT8, and the heads that are tied to them."""

import json

import numpy as np
import pytest
from onnx import helper, save
from support.command import run_mixq
from support.gpu import needs_gpu
from support.graphs import BF16, Builder, error, info, run, samples

import mixq_onnx
from mixq_onnx.execution.cpu import open_session
from mixq_onnx.graph.model import byte_size

WORDS = 1500
FEEDS = [{"ids": np.random.default_rng(seed).integers(-WORDS, WORDS, (2, 9))} for seed in range(3)]


def language_model(width=128, head="tied", dtype=np.float32, opset=17, outlier=30, words=WORDS):
    """Return ids -> `rows` -> one layer -> `logits`. Column 5 of the table is far larger than the others."""
    b = Builder(dtype)
    values = b.values(words, width)
    values[:, 5] *= outlier
    table = b.constant(values, "table")
    hidden = b.op("Tanh", b.linear(b.op("Gather", table, "ids", out="rows"), width, width, name="fc"))
    weights = {
        "tied": lambda: b.op("Transpose", table),
        "copied": lambda: b.constant(values.T.copy()),
        "own": lambda: b.weight(width, words),
    }
    b.op("MatMul", hidden, weights[head](), name="head", out="logits")
    outputs = {"rows": ["batch", "length", width], "logits": ["batch", "length", words]}
    return b.model({"ids": info("ids", ["batch", "length"], np.int64)}, outputs, opset)


def large_tensors(result, width):
    return [byte_size(t) / (WORDS * width) for t in result.model.graph.initializer if np.prod(t.dims) >= WORDS * width]


def with_int8_table(source, **options):
    result = mixq_onnx.quantize(source, **options)
    assert len(result.tables) == 1
    return result


def check_rows(source, result):
    """The small columns must be as exact as the large one."""
    (wanted, _), (got, _) = (open_session(model).run(None, FEEDS[0]) for model in (source, result.model))
    errors = (got.astype(np.float64) - wanted).std((0, 1)) / wanted.astype(np.float64).std((0, 1))
    assert np.median(errors) < 0.012
    assert errors.max() < 0.1


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({}, {}),
        ({"head": "copied"}, {}),
        ({"width": 100, "opset": 11}, {}),
        ({"dtype": BF16}, {}),
        ({}, {"dtype": "fp16"}),
        ({"outlier": 1}, {"rotate": False}),
        ({}, {"scheme": "w4a16"}),
        ({}, {"effort": "high"}),
        ({}, {"scheme": "w4a16", "effort": "high"}),
        ({}, {"min_cosine": 0.99}),
        ({}, {"quantize_head": True, "outliers": 3}),
    ],
)
def test_a_tied_pair_is_stored_once_in_int8(model, options):
    source = language_model(**model)
    result = mixq_onnx.quantize(source, calib=FEEDS * 2, **options)
    assert large_tensors(result, model.get("width", 128)) == [1]
    assert len(result.tables) == 1
    check_rows(source, result)


@pytest.mark.parametrize(
    ("head", "options", "bytes_per_weight"),
    [
        ("own", {}, [1, 1]),
        ("tied", {"float_embeddings": True}, [4]),
        ("tied", {"float_embeddings": True, "quantize_head": True}, [1, 4]),
        ("tied", {"scheme": "fp8", "quantize_head": True}, [1, 1]),
        ("tied", {"rotate": False}, [1, 1]),
        ("own", {"exclude": "head"}, [1, 4]),
        ("own", {"include": "fc"}, [4, 4]),
    ],
)
def test_what_else_is_stored(head, options, bytes_per_weight):
    source = language_model(head=head)
    result = mixq_onnx.quantize(source, calib=FEEDS, **options)
    assert sorted(large_tensors(result, 128)) == bytes_per_weight
    check_rows(source, result)


def test_without_data_the_head_and_its_table_stay_float_and_the_summary_says_so(tmp_path, capsys):
    save(language_model(), tmp_path / "model.onnx")
    told = run_mixq(capsys, "quantize", tmp_path / "model.onnx", "-o", tmp_path / "q.onnx", "--scheme", "w8a16").out
    assert "The table 'table' stays float, since a float MatMul reads it too." in told
    assert "Left in float: 750.0 KiB, 9" in told
    assert "750.0 KiB: the output head, whose outlier columns only data shows" in told


def test_a_small_head_stays_float():
    b = Builder()
    b.linear(b.linear("x", 64, 64), 64, 4, name="head", out="logits")
    result = mixq_onnx.quantize(b.model({"x": ["rows", 64]}, {"logits": ["rows", 4]}), calib=samples(9, 64))
    assert [entry.key for entry in result.skipped] == ["head"]


def test_experts_are_named_among_what_stays_float():
    b = Builder()
    experts = b.weight(4, 64, 64), "", b.weight(4, 64, 64)
    b.op("MoE", b.linear("x", 64, 64), b.linear("x", 64, 4), *experts, k=1, domain="com.microsoft", out="y")
    model = b.model({"x": ["rows", 64]}, {"y": ["rows", 64]})
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    left = mixq_onnx.quantize(model, scheme="w8a16", exclude="expert").float_bytes
    assert left["mixture-of-experts nodes"] == 2 * 4 * 64 * 64 * 4


def test_an_empty_batch_is_looked_up():
    model = with_int8_table(language_model(), calib=FEEDS).model
    assert run(model, [{"ids": np.zeros((2, 0), np.int64)}])[0][0].shape == (2, 0, 128)


def test_a_plan_replays_the_tables_and_one_of_version_1_leaves_them(tmp_path):
    source, plan = language_model(head="own"), tmp_path / "plan.json"
    first = with_int8_table(source, calib=FEEDS, save_plan=plan)
    assert mixq_onnx.quantize(source, calib=FEEDS, plan=plan).model == first.model
    layers = {"fc": {"scheme": "w8a8"}, "head": {"scheme": "float"}}
    plan.write_text(json.dumps({"format": "mixq-plan", "version": 1, "layers": layers}))
    assert large_tensors(mixq_onnx.quantize(source, calib=FEEDS, plan=plan), 128) == [4, 4]


@pytest.mark.parametrize("head", ["tied", "own"])
def test_the_result_builds_into_an_engine_and_exports(head, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    source = language_model(head=head, dtype=np.float16)
    model = with_int8_table(source, calib=FEEDS).model
    shapes = {"ids": ((1, 1), (2, 9), (2, 64))}
    assert mixq_onnx.build(model, shapes=shapes, architectures=[89], tune=False).serialized
    (native,) = mixq_onnx.export_native(model, tmp_path / "native.onnx").files
    assert mixq_onnx.compare(source, native, FEEDS).passed


@needs_gpu
@pytest.mark.parametrize("words", [50_257, 262_144])
@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_a_large_vocabulary_runs_on_the_kernels(words, scheme):
    source = language_model(dtype=np.float16, words=words)
    model = mixq_onnx.quantize(source, calib=FEEDS, scheme=scheme).model
    session = mixq_onnx.session(model)
    for shape in [(1, 1), (2, 9), (3, 100)]:
        feed = {"ids": np.random.default_rng(0).integers(0, words, shape)}
        assert error([open_session(model).run(None, feed)], [session.run(None, feed)]) < 0.05


def test_a_column_that_spikes_in_a_few_rows_does_not_coarsen_the_rest_of_them():
    b = Builder()
    values = b.values(WORDS, 128)
    values[:9, 5] = 4 * np.abs(values).max()
    b.linear(b.op("Gather", b.constant(values, "table"), "ids", out="rows"), 128, 128, out="y")
    source = b.model({"ids": info("ids", ["length"], np.int64)}, dict.fromkeys(("rows", "y"), ("length", 128)))
    rows, _ = open_session(with_int8_table(source, scheme="w8a16").model).run(None, {"ids": np.arange(9)})
    step_by_the_spike = values[0, 5] / 127
    assert np.delete(np.abs(rows - values[:9]), 5, axis=1).max() < step_by_the_spike / 4
