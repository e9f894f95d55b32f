"""A kernel never broadcasts, so an Add is taken only where the graph proves that its operands have one shape."""

import numpy as np
import pytest
from support.fusing import X, Y, feed_for, fused_ops, layer_norm
from support.graphs import Builder, K, N, info


def both_adds(b, x, other):
    b.op("Add", other, b.linear(x, K, K), out="y")
    b.linear(layer_norm(b, b.op("Add", x, other)), out="z")


def layers(ops):
    return sorted(op for op in ops if op.startswith("Q"))


TAKEN, LEFT = ["Q_AddLayerNorm", "Q_Residual"], ["Q", "Q_LayerNorm"]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (X, TAKEN),
        (["batch", 1, K], LEFT),
        (["tokens", K], LEFT),
        (["batch", "tokens", 1], LEFT),
        (["batch", "other", K], LEFT),
        ([None, "tokens", K], LEFT),
    ],
    ids=str,
)
def test_declared_shapes(shape, expected):
    b = Builder()
    both_adds(b, "x", "r")
    assert layers(fused_ops(b.model({"x": X, "r": shape}, {"y": X, "z": Y}))) == expected


@pytest.mark.parametrize("name", [None, "?", "-1"])
def test_nameless_dimensions_prove_nothing(name):
    b = Builder()
    both_adds(b, "x", "r")
    source = b.model({"x": [name, K], "r": [name, K]}, {"y": [name, K], "z": [name, N]})
    assert layers(fused_ops(source, feed_for(source, x=np.eye(3, K)))) == LEFT


def test_a_constant_stays():
    b = Builder()
    both_adds(b, "x", b.weight(5, K))
    assert layers(fused_ops(b.model({"x": [5, K]}, {"y": [5, K], "z": [5, N]}))) == LEFT


def size(b, axis):
    return b.op("Unsqueeze", b.op("Gather", b.op("Shape", "x"), b.ints(axis)), b.ints([0]))


def through_heads(b, first, second):
    heads = b.op("Reshape", "x", b.op("Concat", size(b, 0), size(b, 1), b.ints([-1, 8]), axis=0))
    return b.op("Reshape", b.op("Tanh", heads), b.op("Concat", first, second, b.ints([K]), axis=0))


@pytest.mark.parametrize(("axes", "expected"), [((0, 1), TAKEN), ((1, 0), LEFT)])
def test_shapes_are_followed_through_reshapes(axes, expected):
    b = Builder()
    both_adds(b, "x", through_heads(b, *(size(b, axis) for axis in axes)))
    source = b.model({"x": X}, {"y": [None, None, K], "z": [None, None, N]})
    assert layers(fused_ops(source, feed_for(source, x=np.eye(5, K)[None]))) == expected


def test_position_embeddings_keep_the_shape():
    b = Builder()
    table = b.op("Slice", b.weight(1, 16, K), b.ints([0]), size(b, 1), b.ints([1]))
    both_adds(b, b.op("Add", "x", table, out="embedded"), through_heads(b, size(b, 0), size(b, 1)))
    assert layers(fused_ops(b.model({"x": X}, {"y": X, "z": Y}))) == TAKEN


def test_a_slice_may_be_shorter_than_asked():
    b = Builder()
    both_adds(b, "x", b.op("Slice", "r", b.ints([0]), size(b, 1), b.ints([1])))
    assert layers(fused_ops(b.model({"x": X, "r": ["batch", "other", K]}, {"y": X, "z": Y}))) == LEFT


def test_a_product_that_is_needed_elsewhere_keeps_its_add():
    b = Builder()
    b.op("Add", "x", b.linear("x", K, K, out="product"), out="y")
    assert fused_ops(b.model({"x": X}, {"y": X, "product": X})) == ["Q", "Add"]


def test_one_of_two_layers_takes_their_sum():
    b = Builder()
    b.op("Add", b.linear("x"), b.linear("r"), out="y")
    assert fused_ops(b.model({"x": X, "r": X}, {"y": Y})) == ["Q", "Q_Residual"]


def test_a_residual_that_is_computed_after_the_layer():
    b = Builder()
    b.op("Add", b.linear("x", K, K), b.op("Tanh", "x"), out="y")
    assert fused_ops(b.model({"x": X}, {"y": X})) == ["Tanh", "Q_Residual"]


@pytest.mark.parametrize(("rows", "expected"), [((0, 1), ["Q_Residual"]), ((1, 0), None)])
def test_the_reshapes_around_a_gemm_go_if_they_undo_each_other(rows, expected):
    b = Builder()
    product = b.op("Gemm", b.op("Reshape", "x", b.ints([-1, K])), b.weight(K, K), b.weight(K))
    shape = b.op("Concat", *(size(b, axis) for axis in rows), b.ints([K]), axis=0)
    b.op("Add", b.op("Reshape", product, shape), "x", out="y")
    source = b.model({"x": X}, {"y": info("y", [None, None, K])})
    ops = fused_ops(source, feed_for(source, x=np.eye(5, K)[None]))
    assert ops == expected if expected else ops.count("Reshape") == 2
