"""The guard that transformers' exporter puts after attention."""

import pytest
from support.attending import HEADS_FIRST, WIDTH, Net, fused, only_node
from support.graphs import op_types


def guarded(visible, counted=None, least=1):
    b = Net()
    flags = visible(b)
    bias = b.op("Mul", b.cast(b.op("Not", flags)), b.scalar(b.lowest))
    q, k, v = (b.split(b.dense("x")) for _ in "qkv")
    y = b.op("MatMul", b.op("Softmax", b.op("Add", b.scores(q, k), bias), axis=-1), v)
    count = b.op("ReduceSum", b.cast(counted(b) if counted else flags), b.ints([-1]))
    y = b.op("Where", b.op("Less", count, b.scalar(least)), b.scalar(0), y)
    return b.finish(b.op("Reshape", b.op("Transpose", y, perm=HEADS_FIRST), b.ints([0, 0, WIDTH])))


def everything(b):
    return b.op("Expand", b.constant(True), b.vector(b.size("x", 0), 1, b.size("x", 1), b.size("x", 1)))


@pytest.mark.parametrize(
    ("visible", "kind", "causal"),
    [
        (everything, "Packed", 0),
        (Net.keys, "PackedBias", 0),
        (lambda b: b.op("And", b.triangle(), b.keys()), "PackedBias", 1),
    ],
    ids=["no mask", "padding", "causal"],
)
def test_the_node_gives_the_zeros(visible, kind, causal):
    result = fused(guarded(visible))
    assert (only_node(result)[0], only_node(result)[1]["causal"]) == (kind, causal)
    assert not {"ReduceSum", "Transpose"} & set(op_types(result.model))


@pytest.mark.parametrize(
    "source", [guarded(Net.keys, least=2), guarded(Net.keys, lambda b: b.op("Not", b.keys()))], ids=["limit", "flags"]
)
def test_any_other_guard_stays(source):
    assert "ReduceSum" in op_types(fused(source).model)
