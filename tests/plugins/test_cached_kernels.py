"""Attention over a cache against its reference. Outputs, the workspace and the cache's spare rows start out as NaN."""

from dataclasses import asdict, replace
from functools import cache

import ml_dtypes
import numpy as np
import pytest
from support.attention_cases import cached_case, model_of
from support.gpu import every_tactic, needs_gpu, skip_unless

import mixq_onnx
from mixq_onnx.plugins.launch.attention_step import Step
from mixq_onnx.plugins.launch.driver import Buffer, Stream
from mixq_onnx.plugins.launch.expressions import ALL_BUT_FIRST
from mixq_onnx.plugins.launch.program import Program
from mixq_onnx.plugins.launch.resident import Resident

pytestmark = needs_gpu


EVERY_OPTION = {"normed": True, "capped": True, "sinks": True}


def tactics_for(node, feed):
    """A step takes only calls with one new token in each sequence."""
    is_step = (feed["most_tokens"][0] if node.op.paged else feed["qkv"].shape[1]) == 1
    return [tactic for tactic in every_tactic(node) if is_step or not isinstance(tactic, Step)]


def outputs_of(node, feed, tactic, in_place):
    placed = Resident(node, {}).place(feed)
    if in_place:
        shared = {f"present_{part}": placed.buffers[f"past_{part}"] for part in ("key", "value")}
        placed = replace(placed, buffers=placed.buffers | shared)
    if placed.rows:
        placed.launch(program_of(node, tactic, in_place), stream := Stream())
        stream.synchronize()
    return {name: array.astype(np.float64) for name, array in placed.outputs().items()}


@cache
def program_of(node, tactic, reads_early):
    return Program(node, {1: tactic}, settled=ALL_BUT_FIRST * reads_early)


def check(node, feed):
    op, expected = node.op, node.op.reference(feed, asdict(node.spec))
    tolerance = 1.5e-2 if node.spec.type_name == "BFLOAT16" or op.int8 else 4e-3
    for tactic in tactics_for(node, feed):
        for in_place in {False, feed["past_key"].shape == expected["present_key"].shape}:
            for name, actual in outputs_of(node, feed, tactic, in_place).items():
                wanted, where = expected[name].astype(np.float64), f"{name}, {tactic}, in place: {in_place}"
                if name == "y":  # Padding may get any number.
                    actual = actual * wanted.any(-1, keepdims=True)
                elif not (in_place or op.paged) or op.slides:  # A copy's spare rows are zeros.
                    actual, wanted = np.where(np.isnan(wanted) & in_place, 0, actual), np.nan_to_num(wanted)
                np.testing.assert_array_equal(np.isnan(actual), np.isnan(wanted), where)
                excess = np.abs(actual - wanted) - tolerance * np.abs(wanted).max(-1, keepdims=True)
                assert not np.any(excess > (op.int8 and name != "y")), where


@pytest.mark.parametrize(
    ("tokens", "lengths", "past"),
    [
        (1, [1], 0),
        (1, [65, 64, 1], 64),
        (1, [257, 2, 129], 300),
        (1, [1500, 3, 700], 4096),
        (5, [1030, 5], 1025),
        (150, [150, 20, 1], 0),
        (130, [130, 77], 400),
        (200, [533], 1000),
        (1, range(1, 300), 299),
        (1, [], 9),
    ],
)
def test_prompts_and_steps_in_a_cache_that_grows_or_has_room(tokens, lengths, past):
    check(*cached_case(tokens, lengths, past))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "rotary_size", "interleaved"),
    [(7, 1, 128, 128, 0), (2, 2, 256, 64, 1), (24, 2, 80, 48, 0), (3, 3, 48, 48, 1), (4, 1, 24, 0, 0)],
)
def test_any_heads_and_any_part_of_them_turned(heads, kv_heads, head_size, rotary_size, interleaved, dtype):
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_size": head_size, "rotary_size": rotary_size}
    for tokens in (1, 70):
        check(*cached_case(tokens, [600, 90], 640, interleaved=interleaved, dtype=dtype, **sizes))


@pytest.mark.parametrize(
    "kinds",
    [
        {"window": "mask", "positioned": True, **EVERY_OPTION},
        {"int8": True, "head_size": 128, "heads": 8},
        {"int8": True, "window": "mask", "head_size": 80, "heads": 32, "dtype": ml_dtypes.bfloat16, **EVERY_OPTION},
        {"int8": True, "head_size": 256, "heads": 4, "kv_heads": 1, "keys_seen": 300, "window": "mask"},
        {"heads": 34},
    ],
    ids=str,
)
def test_every_option_in_prompts_chunks_and_steps(kinds):
    for sizes in [
        (150, [150, 20, 1], 0),
        (1, [1500, 3, 700], 2048),
        (1, [257], 256),
        (5, [1030, 5], 1025),
        (200, [533], 600),
    ]:
        check(*cached_case(*sizes, **kinds))


@pytest.mark.parametrize(
    "kinds", [{"keys_seen": 5}, {"keys_seen": 512, **EVERY_OPTION}, {"keys_seen": 100, "int8": True}], ids=str
)
def test_a_cache_that_slides_keeps_its_window_in_order(kinds):
    window = kinds["keys_seen"]
    for tokens, lengths in [
        (1, [window - 1, window, window + 1, 3 * window, 1]),
        (1, [2000]),
        (700, [700, 3]),
        (9, [window + 4]),
        (140, [900]),
    ]:
        check(*cached_case(tokens, lengths, window, window="cache", **kinds))
    for tokens, lengths, past in [(3, [3, 2], 4), (1, [4], 4), (1, [4], 3), (700, [700], 0)]:  # shorter than the window
        check(*cached_case(tokens, lengths, past, window="cache", **kinds))


@pytest.mark.parametrize(("window", "past"), [(None, 600), ("mask", 600), ("cache", 50)])
def test_chunks_may_be_padded_or_idle(window, past):
    for counts in ([1, 0, 1], [7, 0, 2], [300, 1, 0]):
        check(*cached_case(counts, [310, 70, 9], past, window=window, chunked=True, positioned=window == "mask"))


@pytest.mark.parametrize(
    "kinds",
    [
        {"head_size": 128},
        {"window": "mask", **EVERY_OPTION},
        {"int8": True, "head_size": 128},
        {"heads": 34},
        {"head_size": 256},
    ],
    ids=str,
)
@pytest.mark.parametrize("page", [16, 256])
def test_pages_serve_steps_beside_prompts(page, kinds):
    for counts, lengths in [
        ([1, 1, 1], [1, 700, 257]),
        ([1], [1300]),
        ([1, 300, 0, 1, 2, 129], [513, 300, 40, 1, 900, 400]),
    ]:
        check(*cached_case(counts, lengths, page, paged=True, **kinds))


@pytest.mark.parametrize(
    "kinds", [{"window": "mask", "keys_seen": 7000, "sinks": True}, {"int8": True}, {"paged": True}], ids=str
)
@pytest.mark.parametrize("on_hopper", [False, True])
def test_a_long_cache_is_split_into_parts_in_every_call(on_hopper, kinds):
    node, feed = cached_case([1, 1] if "paged" in kinds else 1, [9000, 5], 256 if "paged" in kinds else 9100, **kinds)
    if on_hopper:
        skip_unless(90, exactly=True)
    else:
        check(node, feed)
    placed, stream, step = Resident(node, {}).place(feed), Stream(), Step.default(node.spec, on_hopper)
    for qkv in (-feed["qkv"], feed["qkv"]):  # The workspace holds the first call's parts during the second.
        replacing = {"qkv": Buffer.of(qkv)}
        placed.launch(program_of(node, step, False), stream, replacing)
        stream.synchronize()
    np.testing.assert_array_equal(placed.outputs()["y"], outputs_of(node, feed, step, False)["y"])


def test_a_position_before_the_cache_is_the_first():
    node, feed = cached_case(2, [40, 1], 40)
    wild = feed | {"last_positions": np.array([39, -(2**31)], np.int32)}
    for tactic in tactics_for(node, feed):
        np.testing.assert_equal(outputs_of(node, wild, tactic, True), outputs_of(node, feed, tactic, True))


@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.parametrize("length", [-1, 48, 2**31 - 1])
def test_a_sequence_that_runs_past_its_pages_gets_nan_and_writes_nothing(length, tokens):
    node, feed = cached_case([tokens] * 2, [40, 9], 16, paged=True)
    wild = feed | {"past_lengths": np.array([length, 9 - tokens], np.int32)}
    for tactic in tactics_for(node, feed):
        actual, pages = outputs_of(node, wild, tactic, True), feed["page_table"][0]
        assert np.isnan(actual["y"]).all(-1).tolist() == [True] * tokens + [False] * tokens
        np.testing.assert_array_equal(actual["present_key"][pages], feed["past_key"][pages])


@pytest.mark.parametrize("tokens", [1, 2])
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("past", "last"), [(40, 40), (40, 2**31 - 1), (600, 43)], ids=["cache", "far", "tables"])
def test_a_sequence_with_no_room_gets_nan_and_keeps_its_cache(past, last, in_place, tokens):
    node, feed = cached_case(tokens, [40, 9], past)  # The rotary tables have 43 rows.
    feed |= {name: np.nan_to_num(feed[name], nan=3) for name in ("past_key", "past_value")}
    too_long = feed | {"last_positions": np.array([last, 8], np.int32)}
    for tactic in tactics_for(node, feed):
        good, actual = (outputs_of(node, given, tactic, in_place) for given in (feed, too_long))
        assert np.isnan(actual["y"][0]).all()
        for part in ("key", "value"):
            np.testing.assert_array_equal(actual[f"present_{part}"][0], feed[f"past_{part}"][0])
        for name in good:
            np.testing.assert_array_equal(actual[name][1], good[name][1])


def test_a_session_refuses_such_a_sequence_and_goes_on():
    node, feed = cached_case(2, [40, 9], 40)
    session = mixq_onnx.session(model_of(node, feed))
    before = session.run(["y"], feed)
    with pytest.raises(Exception, match="is 40, but must be below 40"):
        session.run(None, feed | {"last_positions": np.array([40, 8], np.int32)})
    np.testing.assert_array_equal(session.run(["y"], feed), before)
