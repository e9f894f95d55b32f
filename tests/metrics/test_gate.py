"""The default thresholds fail what is plainly broken, however small its share, and pass what is only noisy."""

import numpy as np
import pytest
from support.feeds import declared

from mixq_onnx.metrics.masks import real_tokens
from mixq_onnx.metrics.outputs import Accumulator
from mixq_onnx.metrics.thresholds import COARSE, Thresholds

LIMITS = pytest.mark.parametrize("limits", [Thresholds(), COARSE], ids=["8-bit", "4-bit"])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def failures(source, other, limits=None, name="y", feed=None, outputs=()):
    """Judge arrays whose first axis counts the samples."""
    accumulator = Accumulator(outputs)
    for expected, actual in zip(source, other, strict=True):
        accumulator.add(feed or {}, {name: expected}, {name: actual})
    return " ".join((limits or Thresholds()).failures(accumulator.result()))


def changed(array, where, change):
    copy = array.copy()
    copy[where] = change(copy[where])
    return copy


def zero(values):
    return 0


def scrambled(values):
    return normal(*values.shape, seed=1)


@LIMITS
@pytest.mark.parametrize(
    ("shape", "where", "change", "place"),
    [
        ((300, 1, 8, 64), np.s_[217], scrambled, "for sample 217"),
        ((1, 300, 8, 64), np.s_[0, 217], scrambled, "for sample 0, row 217"),
        ((300, 1, 384), np.s_[217], scrambled, "for sample 217"),
        ((4, 2, 256, 64), np.s_[2, 1, 77], zero, "for sample 2, row 1, position 77"),
        ((1, 1, 256, 9), np.s_[0, 0, 77], zero, "for sample 0, position 77"),
        ((4, 2, 256, 64), np.s_[2, 1, 77], np.negative, "for sample 2, row 1, position 77"),
        ((4, 2, 256, 64), np.s_[:, :, 0], scrambled, "for token 0 of each sample"),
        ((4, 2, 256, 64), np.s_[:, :, -1], scrambled, "for each last token"),
        ((4, 1, 64, 768), np.s_[..., 500], zero, "for channel 500"),
        ((200, 1, 768), np.s_[..., 500], np.negative, "for channel 500"),
    ],
)
def test_one_broken_part_fails_and_is_named(limits, shape, where, change, place):
    source = normal(*shape)
    noisy = source + 0.02 * normal(*shape, seed=2)
    assert not failures(source, noisy, limits)
    assert place in failures(source, changed(noisy, where, change), limits)


@LIMITS
@pytest.mark.parametrize("change", [zero, np.negative])
def test_a_classifier_that_is_wrong_on_one_of_hundreds_of_samples_fails(limits, change):
    source = np.sign(normal(500, 1, 1)) * [3, -3]
    assert "for sample 217" in failures(source, changed(source, 217, change), limits, "logits")


@pytest.mark.parametrize("shape", [(1, 1000), (1000, 1)])
def test_one_wrong_score_among_hundreds_fails(shape):
    source = np.sign(normal(*shape))
    assert "position_snr_db" in failures(
        source, changed(source, (-1, -1), np.negative), feed={"x": np.ones((shape[1], 4))}
    )


@LIMITS
def test_one_head_of_a_cache_fails(limits):
    source = normal(2, 1, 64, 16, 8)
    assert "channel" in failures(source, changed(source, np.s_[:, :, 5], zero), limits, "present.0.key")


@LIMITS
def test_the_level_of_logits_neither_counts_nor_hides_an_error(limits):
    source = normal(2, 1, 64, 2000) * 3 - 50
    assert not failures(source, changed(source, np.s_[1, 0, 9], lambda row: row + 50), limits, "logits")
    assert "position 9" in failures(source, changed(source, np.s_[1, 0, 9], lambda row: -100 - row), limits, "logits")


@LIMITS
@pytest.mark.parametrize("samples", [1, 40])
@pytest.mark.parametrize("share", [0.02, 0.9])
@pytest.mark.parametrize("fill", [-1e4, 1e9, -np.inf])
def test_huge_values_do_not_hide_the_scores_beside_them(limits, samples, share, fill):
    scores, filled = normal(samples, 1, 200), np.random.default_rng(0).random((samples, 1, 200)) < share
    assert failures(np.where(filled, fill, scores), np.where(filled, fill, -scores), limits)
    assert not failures(np.where(filled, fill, scores), np.where(filled, fill, 1.01 * scores), limits)


@LIMITS
def test_a_constant_output_fails_however_large_the_mean(limits):
    source = 20 * normal(64, seed=3) + normal(4, 1, 64)
    assert "variation_snr_db" in failures(source, np.broadcast_to(source.mean(0), source.shape), limits)


@pytest.mark.parametrize("shape", [(3, 1, 1), (2000, 1, 1), (2000, 1, 2), (8, 1, 768), (8, 2, 512, 16)])
@pytest.mark.parametrize(("limits", "snr_db"), [(Thresholds(), 22), (COARSE, 14)], ids=["8-bit", "4-bit"])
def test_plain_noise_passes_though_some_values_are_near_zero(shape, limits, snr_db):
    source = normal(*shape)
    assert not failures(source, source + source.std() * 10 ** (-snr_db / 20) * normal(*shape, seed=1), limits)


def test_samples_that_differ_by_less_than_the_noise_pass():
    source = normal(64) + 0.005 * normal(8, 1, 64, seed=1)
    assert not failures(source, source + 0.02 * normal(8, 1, 64, seed=2))


@LIMITS
@pytest.mark.parametrize("dtype", [bool, np.int64, np.uint8])
def test_sparse_tags_that_are_lost_fail_but_a_near_tie_does_not(limits, dtype):
    tags = (normal(4, 2, 256) > 2.2).astype(dtype)
    assert "for the values other than" in failures(tags, np.zeros_like(tags), limits)
    assert not failures(tags, changed(tags, np.s_[0, 0, 0], np.logical_not), limits)


@LIMITS
@pytest.mark.parametrize(
    ("lose", "place"),
    [
        (lambda tags: changed(tags, 217, lambda row: row + 1), "sample 217"),
        (lambda tags: changed(tags, np.s_[..., 3], lambda column: column + 1), "position 3"),
        (lambda tags: np.where(tags == 7, 0, tags), "the value 7"),
    ],
)
def test_one_broken_part_of_integers_fails(limits, lose, place):
    tags = np.random.default_rng(0).integers(0, 30, (300, 1, 40))
    assert f"for {place}" in failures(tags, lose(tags), limits)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_padding_may_hold_any_number_but_nothing_else(value):
    source, feed = normal(1, 1, 4, 8), {"attention_mask": np.array([[1, 1, 0, 0]])}
    assert not failures(source, changed(source, np.s_[0, 0, 3], lambda row: 1e6), feed=feed)
    broken = changed(source, np.s_[0, 0, 3], lambda row: value)
    assert "at a padded position, for sample 0" in failures(source, broken, feed=feed)
    assert not failures(broken, broken, feed=feed)


@pytest.mark.parametrize("mask", [[[0.0, 0, 0]], [[0, 0, 0]], [[-1e4, -1e4, -1e4]], [[-np.inf] * 3]])
def test_a_sample_is_never_all_padding(mask):
    source = normal(1, 1, 3, 8)
    assert "cosine" in failures(source, -source, feed={"attention_mask": np.array(mask)})


def test_the_mask_of_a_fixed_cache_hides_no_new_token():
    source, mask = normal(1, 1, 4, 8), np.array([[1, 1, 1, 1, 0, 0]])
    feed = {"input_ids": np.ones((1, 4), int), "attention_mask": mask, "past.0.key": np.zeros((1, 2, 6, 4))}
    assert "position 3" in failures(source, changed(source, np.s_[0, 0, 3], zero), feed=feed)


def test_one_token_of_a_score_for_each_fails():
    source, ids = np.sign(normal(1, 1, 500)), {"input_ids": np.ones((1, 500), int)}
    other, outputs = changed(source, np.s_[0, 0, 9], np.negative), [declared("y", ["batch", "length"])]
    assert "position 9" in failures(source, other, feed=ids, outputs=outputs)


@pytest.mark.parametrize(
    ("name", "mask", "ids", "real"),
    [
        ("attention_mask", "1100 1110", None, "1100 1110"),
        ("attention_mask", "0011 1111", None, "0011 1111"),
        ("attention_mask", "0011", "9912", "0011"),
        ("attention_mask", "1100 0000", "1299 9999", "1100 0000"),
        ("attention_mask", "0011 0000", None, "1100 1111"),
        ("attention_mask", "0011", "1299", "1100"),
        ("key_padding_mask", "0011", None, "1100"),
        ("key_padding_mask", "1100 1111", None, "1100 1111"),
        ("attention_mask", "0011", None, "1111"),
        ("attention_mask", "1100 0000", None, "1111 1111"),
        ("attention_mask", "1100", "9912", "1111"),
    ],
)
def test_a_mask_is_read_by_its_values_and_in_doubt_hides_nothing(name, mask, ids, real):
    def digits(rows):
        return np.array([[*map(int, row)] for row in rows.split()])

    np.testing.assert_array_equal(real_tokens(name, digits(mask), ids and digits(ids)), digits(real))


def test_a_mask_that_the_graph_has_proved_needs_no_other_evidence():
    assert real_tokens("attention_mask", np.array([[0, 1]]), None, proved=True).tolist() == [[False, True]]


def test_a_trial_counts_only_among_the_worst_parts():
    accumulator, source = Accumulator(), normal(1, 8, 64)
    accumulator.add({}, {"y": source}, {"y": source})
    accumulator.add({}, {"y": source}, {"y": -source}, "a trial", is_trial=True)
    (output,) = accumulator.result()
    assert (output.max_error, output.places["sample_snr_db"]) == (0, "a trial")
    assert output.sample_snr_db == pytest.approx(20 * np.log10(1 / 2))


def test_loosening_a_mean_loosens_its_worst_parts():
    def limit(**given):
        return Thresholds(**given).over(Thresholds()).limits()["min_position_snr"]

    assert limit(min_snr=40) == Thresholds().limits()["min_position_snr"]
    assert limit(min_snr=10) == COARSE.min_position_snr
    assert (limit(min_snr=-99), limit(min_snr=-99, min_position_snr=7)) == (-99, 7)
