import numpy as np
import pytest
from support.feeds import declared

from mixq_onnx.metrics.outputs import Accumulator
from mixq_onnx.metrics.thresholds import Thresholds

RANDOM = np.random.default_rng(0)


def measure(name, *samples, **options):
    accumulator = Accumulator(**options)
    for feed, expected, actual in samples:
        accumulator.add({key: np.array(value) for key, value in feed.items()}, {name: expected}, {name: actual})
    return accumulator.result()[0]


def test_errors_add_up_over_samples():
    result = measure("y", ({}, np.array([3.0]), np.array([3.0])), ({}, np.array([4.0]), np.array([4.5])))
    assert result.cosine == pytest.approx(27 / 5 / np.hypot(3, 4.5))
    assert result.snr_db == pytest.approx(20)
    assert result.max_error == 0.5
    assert result.kl is result.pooled_cosine is None


def test_fp16_near_its_limit_does_not_overflow():
    values = np.full((2, 8), 60000, np.float16)
    result = measure("y", ({}, values, -values))
    assert (result.cosine, result.max_error) == (pytest.approx(-1), 120000)


def test_kl_top1_and_perplexity():
    source, other = np.array([[[0.8, 0.2], [0.4, 0.6]]]), np.array([[[0.6, 0.4], [0.9, 0.1]]])
    result = measure("logits", ({"input_ids": [[0, 1]]}, np.log(source) - 100, np.log(other) + 7))
    assert result.kl == pytest.approx((source * np.log(source / other)).sum() / 2)
    assert result.top1 == 0.5
    assert (result.source_perplexity, result.perplexity) == pytest.approx((1 / 0.2, 1 / 0.4))


def test_labels_have_no_perplexity_and_other_names_can_be_logits():
    sample = ({"input_ids": [[50, 60]]}, *RANDOM.normal(size=(2, 1, 2, 3)))
    assert measure("scores", sample).kl is None
    result = measure("scores", sample, logits=["scores"])
    assert result.kl > 0
    assert result.perplexity is None


def test_pooled_cosine_is_the_mean_over_sequences():
    source = np.array([[[2.0, 1], [0, -1]], [[1, 0], [1, 0]]])
    other = np.array([[[1.0, 5], [1, -5]], [[0, 1], [0, 1]]])
    assert measure("hidden", ({}, source, other)).pooled_cosine == pytest.approx(0.5)


@pytest.mark.parametrize("mask", [[1, 1, 1, 0, 0], [0, 0, 1, 1, 1]])
@pytest.mark.parametrize(
    ("name", "shape", "axis"),
    [("logits", (1, 5, 9), 1), ("hidden", (1, 5, 4), 1), ("present", (1, 2, 5, 4), 2), ("start_logits", (1, 5), 1)],
)
def test_padding_does_not_count(mask, name, shape, axis):
    keep, ids = np.array(mask, bool), np.array([[3, 1, 4, 1, 5]]) * mask
    source, other = RANDOM.normal(size=(2, *shape))
    np.moveaxis(other, axis, 0)[~keep] = 1e6
    padded = measure(name, ({"input_ids": ids, "attention_mask": [mask]}, source, other))
    bare = measure(name, ({"input_ids": ids[:, keep]}, source.compress(keep, axis), other.compress(keep, axis)))
    assert padded.problem is None
    assert vars(padded) | {"places": None} == pytest.approx(vars(bare) | {"places": None})


@pytest.mark.parametrize(
    "feed",
    [
        {"input_ids": [[1, 1]], "attention_mask": [[0, 1, 1, 1, 0]]},
        {"input_ids": [[1, 1]], "attention_mask": [[0.0, -1e4]]},
        {"attention_mask": [[0, 1]], "decoder_input_ids": [[1, 1]], "decoder_attention_mask": [[1, 0]]},
        {"encoder_attention_mask": [[0, 1]], "input_ids": [[1, 1]], "attention_mask": [[1, 0]]},
    ],
    ids=["cache", "additive", "encoder-decoder", "decoder"],
)
def test_the_mask_is_that_of_the_outputs_own_sequence(feed):
    assert measure("y", (feed, np.zeros((1, 2, 1)), np.array([[[1.0], [9.0]]]))).max_error == 1


def test_features_are_not_taken_for_tokens():
    sample = ({"attention_mask": [[1, 0]]}, np.zeros((1, 2)), np.array([[1.0, 9.0]]))
    assert measure("y", sample, outputs=[declared("y", ["batch", 2])]).max_error == 9
    assert measure("y", sample, outputs=[declared("y", ["batch", "length"])]).max_error == 1


@pytest.mark.parametrize(
    ("source", "other", "problem"),
    [
        ([1, 2], [1, np.nan], "NaN in the quantized"),
        ([1, np.nan], [1, np.nan], "NaN in the source"),
        ([1, 2], [1, -np.inf], "infinity in the quantized"),
        ([1, np.inf], [1, np.inf], "infinity"),
        ([1, 2], [1, 2, 3], "shape [3] where the source gives [2]"),
        ([], [], "nothing was compared"),
    ],
)
def test_what_never_passes(source, other, problem):
    bad, good = ({}, np.array(source, float), np.array(other, float)), ({}, np.ones(len(source)), np.ones(len(source)))
    (failure,) = Thresholds(min_cosine=-1, min_snr=-1000).failures([measure("logits", good, bad, good)])
    assert problem in failure


def test_tokens_ruled_out_in_both_models_are_sound():
    result = measure("logits", ({}, np.array([[0, 0, -np.inf]]), np.array([[0, np.log(3), -np.inf]])))
    assert result.kl == pytest.approx(0.5 * np.log(2) + 0.5 * np.log(2 / 3))


def test_zeros_integers_and_wrong_scales():
    def passes(source, other):
        return not Thresholds().failures([measure("y", ({}, np.array(source), np.array(other)))])

    assert passes([0.0, 0.0], [0.0, 0.0])
    assert not passes([1.0, 2.0], [0.0, 0.0])
    assert not passes([1.0, 2.0], [2.0, 4.0])
    assert passes([5000, 7], [5000, 7])
    assert not passes([5000, 7], [5001, 7])
