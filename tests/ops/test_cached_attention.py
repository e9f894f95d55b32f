"""The cached attention ops' reference against their function, which runs ONNX Runtime's GroupQueryAttention."""

from dataclasses import asdict

import numpy as np
import pytest
from support.attention_cases import cached_case, model_of

from mixq_onnx.execution.cpu import open_session
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.passes.normalize.expand import for_tensorrt


def check(node, feed, expanded):
    feed, model = {name: np.nan_to_num(array) for name, array in feed.items()}, model_of(node, feed)
    for value in model.graph.input:
        for dim in value.type.tensor_type.shape.dim[-1:]:
            dim.dim_value = feed[value.name].shape[-1]
    if expanded:
        model = for_tensorrt(prepare(load_model(model)))
        assert {each.domain for each in model.proto.graph.node} == {""}
    y, *caches = open_session(model).run(None, {name: np.asarray(array) for name, array in feed.items()})
    expected, *expected_caches = node.op.reference(feed, asdict(node.spec)).values()
    np.testing.assert_allclose(y * expected.any(-1, keepdims=True), expected, atol=1e-5)
    for actual, wanted in zip(caches, expected_caches, strict=True):  # The reference leaves unused rows at 0.
        assert actual.shape == wanted.shape
        np.testing.assert_allclose(actual * wanted.any(-1, keepdims=True), wanted, atol=1e-5)


@pytest.mark.parametrize("expanded", [False, True])
@pytest.mark.parametrize(("rotary_size", "interleaved"), [(0, 0), (64, 0), (32, 0), (32, 1)])
@pytest.mark.parametrize(
    ("tokens", "lengths", "past"), [(1, [9, 4], 8), (1, [9, 4], 20), (7, [7, 3], 0), (7, [7, 3], 20), (4, [11], 7)]
)
def test_every_real_token_gets_the_same(tokens, lengths, past, rotary_size, interleaved, expanded):
    check(
        *cached_case(tokens, lengths, past, rotary_size=rotary_size, interleaved=interleaved, dtype=np.float32),
        expanded,
    )


@pytest.mark.parametrize(
    "kinds",
    [
        {"window": "mask", "positioned": True, "normed": True, "capped": True, "sinks": True},
        {"window": "cache"},
        {"window": "cache", "chunked": True, "positioned": True},
        {"paged": True, "window": "mask", "normed": True, "capped": True, "sinks": True},
        {"paged": True},
    ],
    ids=str,
)
def test_every_option_follows_the_reference(kinds):
    past = 16 if "paged" in kinds else 5 if kinds["window"] == "cache" else 48
    uneven = [([3, 0, 1], [40, 9, 1])] if {"paged", "chunked"} & kinds.keys() else []
    for tokens, lengths in [(1, [33, 4]), (7, [7, 3]), (8, [21]), *uneven]:
        check(*cached_case(tokens, lengths, past, keys_seen=5, dtype=np.float32, **kinds), expanded=True)


@pytest.mark.parametrize(("past", "kinds"), [(48, {}), (5, {"window": "cache"}), (16, {"paged": True})], ids=str)
def test_an_int8_cache_is_read_as_it_is_stored(past, kinds):
    node, feed = cached_case(3, [33], past, keys_seen=5, rotary_size=0, int8=True, **kinds)
    model = model_of(node, feed)
    model.graph.input[0].type.tensor_type.shape.dim[-1].dim_value = feed["qkv"].shape[-1]
    (y, *caches), expected = open_session(model).run(None, feed), node.op.reference(feed, asdict(node.spec))
    np.testing.assert_allclose(y, expected["y"], atol=5e-3)
    np.testing.assert_array_equal(caches, [expected["present_key"], expected["present_value"]])
