"""`--layers` and `--html`, on three layers of which the middle one is made hard to quantize."""

import json
from html.parser import HTMLParser

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.command import run_mixq
from support.feeds import declared
from support.graphs import BF16, Builder, K, info, samples

import mixq_onnx
from mixq_onnx.models.llama import llama_block

WIDTH, LOUD = 64, 5
HARD = "[/x]<script>alert(1)</script>\"'&"
RANDOM = np.random.default_rng(0)
WEIGHTS = (RANDOM.normal(size=(3, WIDTH, WIDTH)) / 8).astype(np.float32)
WEIGHTS[0, :, LOUD] *= 30  # The second layer gets one loud column,
WEIGHTS[1, LOUD] = 0  # which sets its scale but adds nothing to its output.


def chain():
    names = ["first", HARD, "last"]
    nodes = [helper.make_node("MatMul", [f"v{i}", f"w{i}"], [f"v{i + 1}"], name) for i, name in enumerate(names)]
    nodes.append(helper.make_node("Cast", ["attention_mask"], ["mask"], to=TensorProto.FLOAT))
    hidden = ["batch", "length", WIDTH]
    graph = helper.make_graph(
        nodes,
        "chain",
        [declared("v0", hidden, TensorProto.FLOAT), declared("attention_mask", hidden[:2])],
        [declared("v3", hidden, TensorProto.FLOAT), declared("mask", hidden[:2], TensorProto.FLOAT)],
        [numpy_helper.from_array(weight, f"w{i}") for i, weight in enumerate(WEIGHTS)],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


FEED = {"v0": RANDOM.normal(size=(1, 40, WIDTH)).astype(np.float32), "attention_mask": np.ones((1, 40), np.int64)}


def quantized(outliers):
    return mixq_onnx.quantize(chain(), calib=[FEED], outliers=outliers, quantize_head=True, rotate=False).model


def test_the_layer_at_fault_has_the_own_error_and_the_next_inherits_it():
    model = quantized(0)
    first, hard, last = mixq_onnx.compare(chain(), model, [FEED], layers=True).layers
    assert hard.name == HARD
    assert hard.own_error > 3 * max(first.own_error, last.own_error)
    assert first.accumulated_error == pytest.approx(first.own_error, rel=1e-3)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    expected = FEED["v0"] @ WEIGHTS[0] @ WEIGHTS[1] @ WEIGHTS[2]
    error = np.linalg.norm(session.run(["v3"], FEED)[0] - expected) / np.linalg.norm(expected)
    assert last.accumulated_error == pytest.approx(error, rel=0.02)


def test_outliers_and_peaks_are_reported_and_padding_is_not():
    padded = {
        "v0": np.pad(FEED["v0"], [(0, 0), (0, 3), (0, 0)], constant_values=500),
        "attention_mask": np.pad(FEED["attention_mask"], [(0, 0), (0, 3)]),
    }
    bare, hard = (mixq_onnx.compare(chain(), quantized(1), [feed], layers=True).layers[1] for feed in (FEED, padded))
    assert hard.outlier_columns == (LOUD,)
    assert hard.own_error == pytest.approx(bare.own_error, rel=0.01)
    np.testing.assert_allclose(hard.column_peaks, np.abs(FEED["v0"][0] @ WEIGHTS[0]).max(0), rtol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
def test_layers_inside_a_branch_are_measured_where_a_sample_takes_it(dtype):
    b, branches = Builder(dtype), {}
    for name in ("then", "else"):
        scope = b.scope()
        branches[f"{name}_branch"] = scope.graph({}, {scope.linear("x", K, K, name=name): ["rows", K]})
    b.op("If", "flag", out="y", **branches)
    source = b.model({"x": ["rows", K], "flag": info("flag", [], bool)}, {"y": ["rows", K]})
    feeds = samples(20, K, dtype=dtype, flag=True)
    model = mixq_onnx.quantize(source, calib=feeds, quantize_head=True).model
    comparison = mixq_onnx.compare(source, model, feeds, layers=True)
    layers = {layer.name: layer for layer in comparison.layers}
    assert layers["then"].own_error == pytest.approx(10 ** (-comparison.outputs["y"].snr_db / 20), rel=0.05)
    assert (layers["else"].own_error, layers["else"].problem) == (None, "no sample reaches it")


def test_a_model_made_from_another_source_is_refused():
    other = chain()
    for node in other.graph.node:
        node.name += "_other"
    with pytest.raises(mixq_onnx.MixQError, match="name the model that it was made from"):
        mixq_onnx.compare(other, quantized(0), [FEED], layers=True)


@pytest.mark.parametrize("scheme", ["w8a8", "w4a16"])
def test_fusion_changes_neither_the_layers_errors_nor_the_thresholds(scheme):
    source = llama_block(WIDTH, 2 * WIDTH, np.float32)
    feeds = [{"x": FEED["v0"], "context": FEED["v0"][:, ::-1]}]
    plain, fused = (mixq_onnx.quantize(source, calib=feeds, scheme=scheme, fuse=fuse) for fuse in (False, True))
    assert fused.fusions.nodes < len(fused.layers)
    expected, actual = (mixq_onnx.compare(source, x.model, feeds, layers=True) for x in (plain, fused))
    assert actual.thresholds == expected.thresholds
    for error in ("own_error", "accumulated_error", "quantized_bytes"):
        by_name = [{layer.name: getattr(layer, error) for layer in x.layers} for x in (actual, expected)]
        assert by_name[0] == pytest.approx(by_name[1], rel=0.02)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_the_command_ranks_layers_and_writes_a_page_that_stands_alone(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(chain(), "a.onnx")
    onnx.save(quantized(0), "b.onnx")
    np.savez("data.npz", **FEED)
    flags = ["--layers", "--html", "page.html", "--json", "report.json", "--min-snr", "99"]
    outcome = run_mixq(capsys, "compare", "a.onnx", "b.onnx", "--data", "data.npz", *flags)
    assert outcome.code == 1
    assert outcome.out.splitlines()[3].startswith(HARD)
    assert [layer["name"] for layer in json.loads((tmp_path / "report.json").read_text())["layers"]][1] == HARD

    page = Page((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert {"Failed", HARD} <= set(page.texts)
    assert not {tag for tag, _ in page.tags} & {"script", "link", "img"}
    targets = {f"#{attributes['id']}" for tag, attributes in page.tags if tag == "figure"}
    assert len(targets) == 3
    assert {attributes["href"] for _, attributes in page.tags if "href" in attributes} == targets


def test_a_model_without_mixq_layers_gets_a_warning_and_a_page(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("a.onnx", "b.onnx"):
        onnx.save(chain(), name)
    np.savez("data.npz", **FEED)
    outcome = run_mixq(capsys, "compare", "a.onnx", "b.onnx", "--data", "data.npz", "--layers", "--html", "page.html")
    assert outcome.code == 0
    assert "no MixQ linear layers" in outcome.err
    assert "Passed" in Page((tmp_path / "page.html").read_text(encoding="utf-8")).texts


def test_the_page_marks_the_outlier_column():
    page = Page(mixq_onnx.compare(chain(), quantized(1), [FEED], layers=True).to_html())
    marks = [attributes["d"] for tag, attributes in page.tags if tag == "path" and attributes["class"] == "mark"]
    assert marks[1].startswith(f"M{LOUD}.5 ")
    assert marks[1].count("M") == 1
