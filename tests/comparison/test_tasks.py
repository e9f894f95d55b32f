"""Task metrics, on pairs of models whose differences are known."""

import json

import numpy as np
import pytest
from support.command import run_mixq
from support.feeds import WORDS, ids_of
from support.folders import save_folder, tokens
from support.graphs import Builder

import mixq_onnx
from mixq_onnx.comparison.tasks.neighbours import neighbour_overlap


def lookup(rows, output="logits", per_token=False):
    """Return a model that gives the row of a text's first word, or of each of its tokens."""
    b, table = Builder(), np.zeros((len(WORDS), np.size(next(iter(rows.values())))), np.float32)
    for word, row in rows.items():
        table[WORDS.index(word)] = row
    ids = "input_ids" if per_token else b.op("Gather", "input_ids", b.ints(1), axis=1)
    b.op("Gather", b.constant(table), ids, out=output)
    shape = ["batch", "length"] if per_token else ["batch"]
    return b.model({"input_ids": tokens("input_ids")}, {output: [*shape, table.shape[1]]})


@pytest.fixture
def compare(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def compare(models, data, *flags, name="data.csv", classes=None):
        config = {"id2label": classes or {"0": "BAD", "1": "good, fine"}}
        for folder, model in zip("ab", models, strict=True):
            save_folder(tmp_path / folder, {"model.onnx": model}, config=config)
        (tmp_path / name).write_text(data)
        loose = "--min-cosine", "-1", "--min-snr", "-99", "--json", "report.json", "--html", "report.html"
        outcome = run_mixq(capsys, "compare", "a", "b", "--data", name, *loose, *flags)
        if outcome.code < 2:
            outcome.report = json.loads((tmp_path / "report.json").read_text())
            outcome.metrics = next(iter(outcome.report["outputs"].values()))
            outcome.page = (tmp_path / "report.html").read_text()
        return outcome

    return compare


CLASSES = {"a": [1, 0], "b": [0, 1], "c": [0, 0.1], "d": [1, 0]}
CLASSIFIERS = lookup(CLASSES), lookup(CLASSES | {"c": [0.1, 0]})
SCORES = {"a": 1, "b": 2, "c": 3, "d": 4, "e": 5}
RANKERS = lookup(SCORES), lookup(SCORES | {"c": 1.9})
QUERIES = "text,query\na,one\nb,one\nc,one\nd,two\ne,two\n"


@pytest.mark.parametrize("labels", ["0 1 1 1", "bad Fine 1.0 TRUE"])
@pytest.mark.parametrize(("limit", "code"), [("0.25", 0), ("0.2", 1)])
def test_accuracy_and_the_samples_that_flipped(compare, labels, limit, code):
    rows = zip(["a", "b", "c <b>[red]", "d"], labels.split(), strict=True)
    data = "text,label\n" + "\n".join(map(",".join, rows))
    outcome = compare(CLASSIFIERS, data, "--label-column", "label", "--max-accuracy-drop", limit)
    assert (outcome.code, outcome.metrics["source_accuracy"], outcome.metrics["accuracy"]) == (code, 0.75, 0.5)
    classes = {"label": "good, fine", "source": "good, fine", "quantized": "BAD"}
    assert outcome.report["flips"] == [{"sample": "data.csv, line 4", "text": "c <b>[red]", **classes}]
    assert ("c <b>[red]" in outcome.out, "c &lt;b&gt;[red]" in outcome.page) == (True, True)


def stars(compare, labels, classes):
    """Compare perfect classifiers of the first words, which have these labels."""
    model = lookup(dict(zip("abcde", np.eye(5), strict=True)))
    rows = "".join(f"{word},{label}\n" for word, label in zip("abcde", labels.split(), strict=False))
    return compare([model, model], f"text,label\n{rows}", "--label-column", "label", classes=classes)


STARS = {str(number): str(number + 1) for number in range(5)}


@pytest.mark.parametrize("classes", [STARS, [*STARS.values()]], ids=["object", "list"])
@pytest.mark.parametrize("labels", ["0 1 2 3 4", "1 2 3 4 5", "1.0 2.0 3.0 4.0 5.0", "0 1", "LABEL_0 LABEL_1"])
def test_labels_are_all_numbers_or_all_names(compare, labels, classes):
    assert stars(compare, labels, classes).metrics["source_accuracy"] == 1


@pytest.mark.parametrize(
    ("labels", "cause"),
    [("1 2 3", "'1' is ambiguous"), ("0 3 5", "'0' can only be a class's number"), ("1 6", "'6' is no class")],
)
def test_labels_that_fit_both_ways_or_neither_are_refused(compare, labels, cause):
    outcome = stars(compare, labels, STARS)
    assert (outcome.code, cause in outcome.err) == (2, True), outcome.err


def test_rank_agreement_over_all_samples_and_within_groups(compare):
    assert compare(RANKERS, QUERIES).metrics["rank_agreement"] == pytest.approx(0.9)
    outcome = compare(RANKERS, QUERIES, "--group-column", "query", "--min-same-order", "0.6")
    metrics = [outcome.metrics[name] for name in ("rank_agreement", "same_order", "same_best")]
    assert (outcome.code, metrics) == (1, pytest.approx([5 / 6, 0.5, 0.5]))
    assert outcome.report["reordered"] == [{"group": "one", "samples": 3, "swapped_pairs": 1, "best_changed": True}]


def test_neighbours_are_by_cosine_and_a_repeated_sample_counts_once():
    angles = np.arange(12) / 10
    before, after = (np.stack([np.cos(x), np.sin(x)], 1) for x in (angles, np.where(angles == 0, 1.25, angles)))
    assert neighbour_overlap(before, before * np.arange(1, 13)[:, None]) == 1
    nearest = [[set(np.argsort(-x @ row)[1:11]) for row in x] for x in (before, after)]
    expected = np.mean([len(a & b) / 10 for a, b in zip(*nearest, strict=True)])
    assert neighbour_overlap(np.tile(before, (2, 1)), np.tile(after, (2, 1))) == pytest.approx(expected, abs=0.01)
    assert (expected < 0.95, neighbour_overlap(before[:11], after[:11])) == (True, None)


def test_embeddings_get_their_neighbours_overlap(compare):
    random, words = np.random.default_rng(0), "abcdefghij"
    models = [lookup({word: random.normal(size=8) for word in words}, "hidden", per_token=True) for _ in "ab"]
    text = "\n".join(f"{first} {second}" for first in words[:5] for second in words[5:])
    assert compare(models[:1] * 2, text, "--min-neighbour-overlap", "1", name="a.txt").code == 0
    assert compare(models, text, "--min-neighbour-overlap", "0.9", name="a.txt").code == 1


def test_continuations_show_where_the_models_part(compare):
    def decoder(**following):
        rows = {word: np.eye(len(WORDS))[ids_of(then)[1]] for word, then in following.items()}
        return lookup(rows, per_token=True)

    models = decoder(a="b", b="c", c="d", d="d"), decoder(a="b", b="c", c="e", e="e")
    outcome = compare(models, "a b\n", "--min-same-tokens", "0.5", name="a.txt")
    (found,) = outcome.report["continuations"]
    assert (found["shared"].split(), found["source"][:4], found["quantized"][:4]) == (["b", "c"], " d d", " e e")
    assert (outcome.code, outcome.metrics["same_tokens"]) == (1, 2 / 24)
    assert "they part after 2 of 24 tokens" in outcome.out
    assert "<mark> e e" in outcome.page


def test_a_model_that_looks_ahead_is_not_continued(compare):
    b = Builder()
    rows = b.op("Gather", b.weight(len(WORDS), len(WORDS)), "input_ids")
    b.op("Add", rows, b.op("ReduceMean", rows, axes=[1]), out="logits")
    masked = b.model({"input_ids": tokens("input_ids")}, {"logits": ["batch", "length", len(WORDS)]})
    assert compare([masked, masked], "a b c\n", name="a.txt").report["continuations"] == []


@pytest.mark.parametrize(
    ("models", "data", "flags", "cause"),
    [
        (CLASSIFIERS, "text,label\na,0\nb,-1\n", ["--label-column", "label"], "line 3: '-1' is no class"),
        (CLASSIFIERS, QUERIES, ["--max-accuracy-drop", "0"], "It needs a classifier, and --label-column"),
        (CLASSIFIERS, QUERIES, ["--group-column", "query"], "needs an output with one score for each sample"),
        (RANKERS, QUERIES, ["--label-column", "query"], "needs an output with a score for each of several classes"),
        (RANKERS, QUERIES, ["--min-top1", "0.9"], "use --min-rank-agreement"),
        (RANKERS, QUERIES, ["--group-column", "text"], "no group has two samples"),
    ],
)
def test_a_flag_that_fits_no_output_is_refused(compare, models, data, flags, cause):
    outcome = compare(models, data, *flags)
    assert (outcome.code, cause in outcome.err) == (2, True), outcome.err


def test_a_detector_is_judged_by_the_objects_that_it_finds():
    def detector(centre):
        b = Builder()
        b.op("Identity", b.constant(np.float32([[[9, 0], [0, 9], [0, 9]]])), out="logits")
        b.op("Identity", b.constant(np.float32([[[centre, 0.5, 0.3, 0.3], *[[0.5, 0.5, 0.1, 0.1]] * 2]])), out="boxes")
        return b.model({"pixels": [1, 3, 2, 2]}, {"logits": [1, 3, 2], "boxes": [1, 3, 4]})

    feeds = [{"pixels": np.zeros((1, 3, 2, 2), np.float32)}]
    found = mixq_onnx.compare(detector(0.5), detector(0.51), feeds, min_same_detections=1, min_box_iou=0.95)
    assert (found.outputs["boxes"].same_detections, found.outputs["boxes"].box_iou) == (1, pytest.approx(29 / 31))
    assert [failure.split()[1] for failure in found.failures] == ["box_iou"]
    assert "box IoU" in found.to_html()
