"""Text is also fed as padded batches and as a long row, and a model is never compared with itself."""

import shutil

import numpy as np
import onnx
import pytest
from support.feeds import CLS, PAD, SEP, declared, save_tokenizer, text_inputs
from support.folders import TEXT, WIDTH, embedded, encoder_decoder, save_folder, tokens
from support.graphs import Builder, chain, samples

import mixq_onnx
from mixq_onnx import MixQError
from mixq_onnx.data import Feeds
from mixq_onnx.data.feeds import Record
from mixq_onnx.data.inputs import Input
from mixq_onnx.data.tokens import Tokenizer
from mixq_onnx.data.trials import Shapes, text_trials

NAMES = ["a batch padded on the right", "a batch padded on the left", "a text of 1,024 tokens"]


def length(b):
    return b.op("Gather", b.op("Shape", "input_ids"), b.ints(1))


def negated_if(condition):
    return lambda b, y: b.op("Where", condition(b), b.op("Neg", y), y)


def has_zero(b, values):
    return b.op("Equal", b.op("ReduceMin", values, keepdims=0), b.ints(0))


def with_positions(count):
    """Return a step that changes nothing, but fails on more tokens than this."""
    return lambda b, y: b.op("Add", y, b.op("Gather", b.constant(np.zeros(count + 1, np.float32)), length(b)))


@pytest.fixture
def compare(tmp_path):
    def compare(change, source=lambda b, y: y, **options):
        for name, step in (("a", source), ("b", change)):
            b = Builder()
            b.op("Identity", step(b, embedded(b)), out="y")
            model = b.model({x: tokens(x) for x in ("input_ids", "attention_mask")}, {"y": ["batch", "length", WIDTH]})
            save_folder(tmp_path / name, {"model.onnx": model}, config={"max_position_embeddings": 1026})
        (tmp_path / "text.txt").write_text(TEXT)
        return mixq_onnx.compare(tmp_path / "a", tmp_path / "b", tmp_path / "text.txt", **options)

    return compare


@pytest.mark.parametrize(
    ("change", "trial"),
    [
        (negated_if(lambda b: has_zero(b, b.op("Gather", "attention_mask", b.ints(-1), axis=1))), NAMES[0]),
        (negated_if(lambda b: has_zero(b, b.op("Gather", "attention_mask", b.ints(0), axis=1))), NAMES[1]),
        (negated_if(lambda b: b.op("Greater", length(b), b.ints(1000))), NAMES[2]),
        (with_positions(256), NAMES[2]),
    ],
)
def test_a_model_that_breaks_in_one_shape_fails(compare, change, trial):
    result = compare(change)
    assert result.failures
    assert all(trial in failure for failure in result.failures)
    assert (result.samples, result.outputs["y"].max_error) == (4, 0)  # The means are of the user's samples alone.
    assert [each["name"] for each in result.to_dict()["trials"]] == NAMES


@pytest.mark.parametrize(
    "limited",
    [
        with_positions(256),
        lambda b, y: b.op("Where", b.op("Greater", length(b), b.ints(256)), b.constant(np.float32("nan")), y),
    ],
)
def test_a_trial_that_is_beyond_the_source_is_reported_and_does_not_fail(compare, limited):
    result = compare(limited, limited)
    assert result.passed
    assert [trial.name for trial in result.trials if trial.skipped] == NAMES[2:]
    assert "Not tried: a text of 1,024 tokens. The source" in result.to_html()


@pytest.mark.parametrize(("longest", "passes"), [(0, True), (256, True), (257, False)])
def test_longest_sets_the_long_trial(compare, longest, passes):
    assert compare(with_positions(256), longest=longest).passed is passes


def test_a_decoder_is_tried_on_its_encoders_results(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    result = mixq_onnx.compare(encoder_decoder(tmp_path / "a"), encoder_decoder(tmp_path / "b"), tmp_path / "text.txt")
    tried = {trial.name.partition(":")[0] for trial in result.trials if not trial.skipped}
    assert (result.passed, tried) == (True, {"encoder_model", "decoder_model", "decoder_model_merged"})


@pytest.mark.parametrize(
    ("batch", "size", "lengths"),
    [
        ("batch", "length", [[45, 22, 7], [45, 22, 7], [100]]),
        (1, "length", [[7], [7], [100]]),
        (2, 16, [[16, 15], [16, 15], [16, 16]]),
    ],
)
def test_trials_fit_fixed_sizes_and_count_positions_from_the_first_token(tmp_path, batch, size, lengths):
    inputs = [*map(Input.of, [*text_inputs(batch, size), declared("position_ids", [batch, size])])]
    trials = text_trials([Record("", ("a b",))], inputs, Tokenizer(save_tokenizer(tmp_path)), Shapes(100, True))
    feeds = [*Feeds(trials, inputs)]
    assert [feed["attention_mask"].sum(1).tolist() for feed in feeds] == lengths
    ids, real, positions = (feeds[1][name][-1] for name in ("input_ids", "attention_mask", "position_ids"))
    assert (ids[0], ids[real == 1][0], ids[-1]) == (PAD, CLS, SEP)
    assert positions[real == 1].tolist() == [*range(real.sum())]


def test_a_model_is_not_compared_with_itself(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    feeds = samples(16, 64)
    onnx.save(chain(), "a.onnx")
    mixq_onnx.quantize("a.onnx", "out/model.onnx", scheme="w8a16")
    (tmp_path / "link.onnx").symlink_to("out/model.onnx")
    shutil.copy("out/model.onnx", "copy.onnx")
    for source, cause in (("out", "both models are"), ("link.onnx", "both models are"), ("copy.onnx", "is a copy")):
        with pytest.raises(MixQError, match=cause):
            mixq_onnx.compare(source, "out/model.onnx", feeds)
    assert mixq_onnx.compare("out/model.onnx", "a.onnx", feeds).passed
    assert "is itself quantized" in caplog.text
