"""Fusion works inside subgraphs, and never across their borders."""

import pytest
from support.fusing import X, Y, feed_for, fused_ops, gelu, layer_norm
from support.graphs import Builder, K, info

FLAG = info("flag", [], bool)


def with_if(b, body, outputs=(), shape=Y):
    then, otherwise = (scope.graph({}, {body(scope): shape}) for scope in (b.scope(), b.scope()))
    b.op("If", "flag", then_branch=then, else_branch=otherwise, out="y")
    source = b.model({"x": X, "r": X, "flag": FLAG}, {"y": shape, **dict(outputs)})
    return fused_ops(source, *(feed_for(source, flag=flag) for flag in (True, False)))


def test_each_branch_is_fused():
    def body(b):
        normed = layer_norm(b, b.op("Add", "x", "r"))
        return b.op("Mul", b.linear(normed), b.linear(normed))

    assert with_if(Builder(), body) == ["If", *["Q_AddLayerNorm", "Split", "Mul"] * 2]


@pytest.mark.parametrize("neighbour", [layer_norm, gelu])
def test_a_neighbour_outside_the_branch_stays_there(neighbour):
    b = Builder()
    value = neighbour(b, "x")
    assert with_if(b, lambda inner: inner.linear(value))[-3:] == ["If", "Q", "Q"]


def test_an_add_outside_the_branch_stays_there():
    b = Builder()
    total = b.op("Add", "x", "r")
    assert with_if(b, lambda inner: inner.linear(layer_norm(inner, total))) == ["Add", "If", *["Q_LayerNorm"] * 2]


def test_an_add_inside_the_branch_stays_there():
    b = Builder()
    product = b.linear("x", K, K)
    assert with_if(b, lambda inner: inner.op("Add", product, "r"), shape=X) == ["Q", "If", "Add", "Add"]


def test_a_branch_reads_the_norm_of_an_outer_layer_and_is_not_merged_with_it():
    b = Builder()
    b.linear(normed := layer_norm(b, "x"), out="z")
    assert with_if(b, lambda inner: inner.linear(normed), {"z": Y}) == ["Q_LayerNormEmitsTransformed", "If", "Q", "Q"]


def test_a_loop_carries_a_fused_result():
    b = Builder()
    inner = b.scope()
    result = inner.op("Add", "state", inner.linear(gelu(inner, inner.linear(layer_norm(inner, "state"), K, K)), K, K))
    inner.op("Identity", "go", out="again")
    inputs = {"index": info("index", [], "int64"), "go": info("go", [], bool), "state": X}
    b.op("Loop", b.ints(3), "", "x", body=inner.graph(inputs, {"again": info("again", [], bool), result: X}), out="y")
    assert fused_ops(b.model({"x": X}, {"y": X})) == ["Loop", "Q_LayerNorm", "Q_GeluResidual", "Identity"]
