"""Text and picture have projections and norms of their own, and attend together."""

import numpy as np
import pytest
from support.attending import HEADS_FIRST, Net, fused
from support.graphs import op_types

from mixq_onnx.inspection import inspect_model

HEADS, SIZE = 2, 16
INPUTS = {"text": ["batch", "words", 32], "picture": ["batch", "patches", 32]}
FEEDS = [
    {name: np.random.default_rng(count).standard_normal((2, count, 32), np.float32) for name, count in sizes.items()}
    for sizes in ({"text": 3, "picture": 5}, {"text": 6, "picture": 1})
]


def joint(normed=("text", "picture"), swap_keys=False):
    b = Net()

    def stream(x):
        q, k, v = (b.op("Reshape", b.dense(x), b.ints([0, 0, HEADS, SIZE])) for _ in range(3))
        return (*(b.norm(heads, SIZE, 17, centred=False) if x in normed else heads for heads in (q, k)), v)

    pairs = list(zip(stream("text"), stream("picture"), strict=True))
    pairs[1] = pairs[1][::-1] if swap_keys else pairs[1]
    q, k, v = (b.op("Transpose", b.op("Concat", *pair, axis=1), perm=HEADS_FIRST) for pair in pairs)
    weights = b.op("Softmax", b.op("MatMul", q, b.op("Transpose", k, perm=[0, 1, 3, 2])), axis=-1)
    y = b.op("Reshape", b.op("Transpose", b.op("MatMul", weights, v), perm=HEADS_FIRST), b.ints([0, 0, HEADS * SIZE]))
    return b.model(INPUTS, {y: ["batch", None, HEADS * SIZE]})


def ours(source):
    return [op.removeprefix("MixQ") for op in op_types(fused(source, FEEDS).model) if op.startswith("MixQ")]


@pytest.mark.parametrize(("normed", "join"), [(("text", "picture"), "JoinStreamsNormed"), ((), "JoinStreams")])
def test_one_node_joins_the_streams(normed, join):
    assert ours(joint(normed)) == [join, "AttentionPacked"]


@pytest.mark.parametrize("options", [{"normed": ("text",)}, {"swap_keys": True}], ids=str)
def test_streams_that_differ_are_joined_in_the_graph(options):
    assert ours(joint(**options)) == ["Attention"]


def test_the_join_is_not_listed_as_a_layer():
    rows = inspect_model(fused(joint(), FEEDS).model).rows
    assert [row.state for row in rows if row.op_type.startswith("MixQ")] == ["fused attention"]
