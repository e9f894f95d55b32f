"""Attention over a cache against its reference. Outputs, the workspace and the cache's spare rows start out as NaN."""

from dataclasses import asdict, replace

import ml_dtypes
import numpy as np
import pytest
from support.attention_cases import cached_case, model_of
from support.gpu import every_tactic, needs_gpu

import mixq_onnx
from mixq_onnx.plugins.launch.resident import Resident

pytestmark = needs_gpu


def outputs_of(node, feed, tactic, in_place):
    resident = Resident(node, {})
    placed = resident.place(feed)
    if in_place:
        shared = {f"present_{part}": placed.buffers[f"past_{part}"] for part in ("key", "value")}
        placed = replace(placed, buffers=placed.buffers | shared)
    return {name: array.astype(np.float64) for name, array in resident.run_placed(placed, tactic).items()}


def check(node, feed):
    expected = node.op.reference(feed, asdict(node.spec))
    tolerance = 1.5e-2 if node.spec.type_name == "BFLOAT16" else 4e-3
    for tactic in every_tactic(node):
        for in_place in {False, feed["past_key"].shape == expected["present_key"].shape}:
            for name, actual in outputs_of(node, feed, tactic, in_place).items():
                wanted = expected[name].astype(np.float64)
                wanted = wanted if in_place else np.nan_to_num(wanted)  # A copy's spare rows are zeros.
                np.testing.assert_array_equal(np.isnan(actual), np.isnan(wanted), f"{name}, {tactic}")
                excess = np.abs(actual - wanted) - tolerance * np.abs(wanted).max(-1, keepdims=True)
                assert not np.any(excess > 0), f"{name}, {tactic}"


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


def test_a_position_before_the_cache_is_a_prompt_of_padding():
    node, feed = cached_case(2, [40, 2], 40)
    wild = feed | {"last_positions": np.array([39, -(2**31)], np.int32)}
    for tactic in every_tactic(node):
        np.testing.assert_equal(outputs_of(node, wild, tactic, True), outputs_of(node, feed, tactic, True))


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(("past", "last"), [(40, 40), (40, 2**31 - 1), (600, 43)], ids=["cache", "far", "tables"])
def test_a_sequence_with_no_room_gets_nan_and_keeps_its_cache(past, last, in_place):
    node, feed = cached_case(2, [40, 9], past)  # The rotary tables have 43 rows.
    feed |= {name: np.nan_to_num(feed[name], nan=3) for name in ("past_key", "past_value")}
    too_long = feed | {"last_positions": np.array([last, 8], np.int32)}
    for tactic in every_tactic(node):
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
