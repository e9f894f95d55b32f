"""adaLN's scale, shift and gate, and the other nodes around the layers of a diffusion transformer."""

import numpy as np
import pytest
from support.fusing import X, Y, feed_for, fused_ops, gelu, number
from support.graphs import Builder, K, N

from mixq_onnx.inspection import inspect_model

END = 2**63 - 1


def cut(b, x, start, end, axis):
    return b.op("Slice", x, *(size if isinstance(size, str) else b.ints([size]) for size in (start, end, axis)))


def split(b):
    return [b.op("Unsqueeze", part, b.ints([1])) for part in b.op("Split", "t", axis=1, out=["t0", "t1", "t2"])]


def sliced(b):
    return [b.op("Reshape", cut(b, "t", start, start + K, -1), b.ints([0, 1, K])) for start in (K, -2 * K - K, 2 * K)]


def from_a_table(b):
    """PixArt adds a table of each block to the rows."""
    rows = b.op("Add", b.op("Reshape", "t", b.ints([0, 3, K])), b.weight(3, K))
    return [b.op("Gather", rows, b.ints([index]), axis=1) for index in (2, 0, -2)]


def modulated(b, scale, shift, one=1, gamma=1):
    normed = b.op("LayerNormalization", "x", b.constant(np.full(K, gamma, b.dtype)), epsilon=0.25)
    return b.op("Add", shift, b.op("Mul", normed, b.op("Add", number(b, one), scale)))


def block(vectors=split, rows="batch", dtype=np.float32, **options):
    b = Builder(dtype)
    scale, shift, gate = vectors(b)
    y = b.linear(gelu(b, b.linear(modulated(b, scale, shift, **options))), N, K)
    b.op("Add", b.op("Mul", gate, b.op("Div", y, number(b, 2))), "x", out="y")
    return b.model({"x": X, "t": [rows, 3 * K]}, {"y": [None, *X[1:]]})


def reasons(source):
    return " ".join(match.reason for match in inspect_model(source, quantize_head=True).unfused())


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("rows", ["batch", 1])
@pytest.mark.parametrize("vectors", [split, sliced])
def test_the_vectors_are_read_where_they_lie(vectors, rows, dtype):
    assert fused_ops(block(vectors, rows, dtype)) == ["Q_AdaLayerNorm", "Q_GeluGatedResidual"]


def test_vectors_with_an_axis_of_their_own():
    ops = [op for op in fused_ops(block(from_a_table)) if op != "Flatten"]
    assert ops == ["Reshape", "Add", "Q_AdaLayerNorm", "Q_GeluGatedResidual"]


def test_vectors_at_an_odd_column_are_read_after_they_are_cut_out():
    b = Builder()
    gate = b.op("Unsqueeze", cut(b, "t", 3, 3 + N, 1), b.ints([1]))
    b.op("Add", b.op("Mul", gate, b.linear("x")), "z", out="y")
    assert fused_ops(b.model({"x": X, "z": Y, "t": ["batch", 64]}, {"y": Y})) == ["Slice", "Q_GatedResidual"]


def apart(b):
    scale, shift, gate = split(b)
    return scale, b.op("Neg", shift), gate


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"one": 2}, "not 1 + scale"),
        ({"gamma": 2}, "no scale or bias of its own"),
        ({"vectors": apart}, "not parts of one value"),
        ({"rows": "other"}, "a row for each sequence"),
    ],
    ids=["factor", "gamma", "apart", "batch"],
)
def test_a_norm_that_no_op_has_stays(options, reason):
    assert "Q_AdaLayerNorm" not in fused_ops(source := block(**options))
    assert reason in reasons(source)


def test_a_gate_stays_if_it_might_enlarge_the_batch():
    source = block(rows="other")
    assert "Q_Gelu" in fused_ops(source, feed_for(source, x=np.ones((1, 5, K)), t=np.arange(6 * K).reshape(2, -1) / K))


def side_by_side(width=16, axis=-1):
    """One norm feeds attention, for which a Tanh stands, and an MLP. They share their last layer."""
    b = Builder()
    scale, shift, gate = split(b)
    normed = modulated(b, scale, shift)
    joined = b.op("Concat", b.op("Tanh", b.linear(normed, K, width)), gelu(b, b.linear(normed)), axis=axis)
    if axis == 1:
        return b.model({"x": X, "t": ["batch", 3 * K]}, {b.linear(joined, N, K): ["batch", None, K]})
    b.op("Add", b.op("Mul", gate, b.linear(joined, width + N, K)), "x", out="y")
    return b.model({"x": X, "t": ["batch", 3 * K]}, {"y": X})


def test_an_mlp_beside_attention_needs_no_split_and_no_concat():
    assert fused_ops(side_by_side()) == ["Q_AdaLayerNorm", "Tanh", "Q_AdaLayerNorm", "Q_LeadGeluGatedResidual"]


@pytest.mark.parametrize(("options", "reason"), [({"width": 12}, "multiple of 8"), ({"width": N, "axis": 1}, "tokens")])
def test_another_concat_stays(options, reason):
    assert "Concat" in fused_ops(source := side_by_side(**options))
    assert reason in reasons(source)


def at_a_size(b):
    size = b.op("Gather", b.op("Shape", "x"), b.ints([0]))
    return cut(b, "x", 0, size, 1), cut(b, "x", size, END, -2)


@pytest.mark.parametrize(
    ("parts", "stays"),
    [
        (at_a_size, False),
        (lambda b: (cut(b, "x", 0, -2, 1), cut(b, "x", -2, END, 1)), False),
        (lambda b: b.op("Split", "x", b.ints([2, 3]), axis=1, out=["first", "second"]), False),
        (lambda b: b.op("Split", "x", b.ints([2, 3]), axis=1, out=["first", "second"])[::-1], True),
        (lambda b: (cut(b, "x", 0, 2, 1), cut(b, "x", 1, END, 1)), True),
        (lambda b: (cut(b, "x", 0, 2, 1), cut(b, "x", 2, 4, 1)), True),
    ],
    ids=["at a size", "from the end", "split", "swapped", "overlapping", "short"],
)
def test_a_concat_goes_only_if_it_undoes_a_cut(parts, stays):
    b = Builder()
    b.linear(gelu(b, b.op("Concat", *parts(b), axis=1)), out="y")
    assert ("Concat" in fused_ops(b.model({"x": X}, {"y": ["batch", None, N]}))) == stays
