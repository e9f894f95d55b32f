"""The cached attention ops' reference against their function, which runs ONNX Runtime's GroupQueryAttention."""

from dataclasses import asdict

import numpy as np
import pytest
from support.attention_cases import cached_case, model_of

from mixq_onnx.execution.cpu import open_session
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.passes.normalize.expand import for_tensorrt


@pytest.mark.parametrize("expanded", [False, True])
@pytest.mark.parametrize(("rotary_size", "interleaved"), [(0, 0), (64, 0), (32, 0), (32, 1)])
@pytest.mark.parametrize(
    ("tokens", "lengths", "past"), [(1, [9, 4], 8), (1, [9, 4], 20), (7, [7, 3], 0), (7, [7, 3], 20), (4, [11], 7)]
)
def test_every_real_token_gets_the_same(tokens, lengths, past, rotary_size, interleaved, expanded):
    node, feed = cached_case(tokens, lengths, past, rotary_size=rotary_size, interleaved=interleaved, dtype=np.float32)
    feed, model = {name: np.nan_to_num(array) for name, array in feed.items()}, model_of(node, feed)
    if expanded:
        for value in model.graph.input:
            for dim in value.type.tensor_type.shape.dim[-1:]:
                dim.dim_value = feed[value.name].shape[-1]
        model = for_tensorrt(prepare(load_model(model)))
        assert {each.domain for each in model.proto.graph.node} == {""}
    outputs = open_session(model).run(None, {name: np.asarray(array) for name, array in feed.items()})
    for actual, expected in zip(outputs, node.op.reference(feed, asdict(node.spec)).values(), strict=True):
        assert actual.shape == expected.shape
        for sequence, length in enumerate(lengths):
            np.testing.assert_allclose(
                actual[sequence, ..., :length, :], expected[sequence, ..., :length, :], atol=1e-5
            )
