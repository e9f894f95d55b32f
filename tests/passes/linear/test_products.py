"""Every form of Gemm and MatMul, and which Add is a bias."""

import itertools

import numpy as np
import pytest
from support.graphs import Builder, K, N, check, info, op_types, samples

M = 6


@pytest.mark.parametrize(("on_left", "trans_a", "trans_b"), list(itertools.product([False, True], [0, 1], [0, 1])))
def test_gemm_with_every_transposition(on_left, trans_a, trans_b):
    b = Builder()
    a_shape, b_shape = ([N, K], [K, M]) if on_left else ([M, K], [K, N])
    result_shape = [a_shape[0], b_shape[1]]
    a_shape, b_shape = a_shape[:: -1 if trans_a else 1], b_shape[:: -1 if trans_b else 1]
    factors = (b.weight(*a_shape), "x") if on_left else ("x", b.weight(*b_shape))
    b.op("Gemm", *factors, b.weight(result_shape[1]), transA=trans_a, transB=trans_b, alpha=-0.5, beta=2.0, out="y")
    x_shape = b_shape if on_left else a_shape
    check(b.model({"x": x_shape}, {"y": result_shape}), samples(*x_shape), outliers=4)


@pytest.mark.parametrize("beta", [1.0, -3.0, 0.0])
@pytest.mark.parametrize("shape", [(), (1,), (N,), (1, 1), (1, N), (M, 1), (M, N)], ids=str)
def test_gemm_with_every_bias_shape(shape, beta):
    b = Builder()
    b.op("Gemm", "x", b.weight(K, N), b.constant(b.values(*shape) + np.float32(2)), beta=beta, out="y")
    result = check(b.model({"x": [M, K]}, {"y": [M, N]}), samples(M, K), fuse=False)
    assert ("Add" in op_types(result.model)) == (M in shape and beta != 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_gemm_whose_third_input_is_computed(dtype):
    b = Builder(dtype)
    b.op("Gemm", "x", b.weight(K, K), "x", beta=0.5, out="y")
    check(b.model({"x": [M, K]}, {"y": [M, K]}), samples(M, K, dtype=dtype))


@pytest.mark.parametrize("third", [(), ("",)])
def test_gemm_without_a_bias_takes_the_add_that_follows(third):
    b = Builder()
    b.op("Add", b.op("Gemm", "x", b.weight(K, N), *third, beta=7.0), b.weight(N), out="y")
    assert len(op_types(check(b.model({"x": [M, K]}, {"y": [M, N]}), samples(M, K)).model)) == 1


@pytest.mark.parametrize("leading", [(), (M,), (2, M), (2, 1, 3, M)], ids=str)
def test_any_leading_dimensions(leading):
    b = Builder()
    b.op("Add", b.weight(N), b.linear("x"), out="y")
    result = check(b.model({"x": [*leading, K]}, {"y": [*leading, N]}), samples(*leading, K), outliers=3)
    assert len(op_types(result.model)) == 1


@pytest.mark.parametrize(("x", "y"), [((K,), (N,)), ((K, M), (N, M)), ((2, K, N), (2, N, N))], ids=str)
def test_matmul_with_the_weight_on_the_left(x, y):
    b = Builder()
    b.op("Add", b.op("MatMul", b.weight(N, K), "x"), b.weight(y[-1]), out="y")
    check(b.model({"x": x}, {"y": y}), samples(*x))


def test_a_weight_with_leading_axes_of_one():
    b = Builder()
    b.op("MatMul", "x", b.weight(1, K, N), out="y")
    check(b.model({"x": [2, M, K]}, {"y": [2, M, N]}), samples(2, M, K))


@pytest.mark.parametrize(
    ("n", "shape", "folded"),
    [
        (N, (N,), True),
        (N, (1, N), True),
        (N, (), True),
        (N, (M, N), False),
        (M, (M, 1), False),
        (N, (1, 1, N), False),
        (1, (5,), False),
    ],
)
def test_an_add_is_folded_only_if_it_is_a_bias(n, shape, folded):
    b = Builder()
    b.op("Add", b.linear("x", K, n), b.constant(b.values(*shape) + np.float32(3)), out="y")
    result = check(b.model({"x": [M, K]}, {"y": np.broadcast_shapes((M, n), shape)}), samples(M, K))
    assert ("Add" not in op_types(result.model)) == folded


@pytest.mark.parametrize("reader", ["node", "output", "subgraph", "subgraph's add"])
def test_a_bias_is_not_folded_if_anything_else_reads_the_product(reader):
    b = Builder()
    product = b.linear("x", out="z" if reader == "output" else "product")
    bias = b.weight(N)
    b.op("Add", *((product, bias) if reader != "subgraph's add" else ("other", "other")), out="y")
    if reader == "node":
        b.op("Neg", product, out="z")
    elif reader != "output":
        branches = [b.scope(), b.scope()]
        outputs = [branches[0].op("Add", product, bias), branches[1].op("Identity", "other")]
        then, otherwise = (scope.graph({}, {name: [M, N]}) for scope, name in zip(branches, outputs, strict=True))
        b.op("If", "flag", then_branch=then, else_branch=otherwise, out="z")
    model = b.model({"x": [M, K], "other": [M, N], "flag": info("flag", [], bool)}, {"y": [M, N], "z": [M, N]})
    result = check(model, samples(M, K, flag=True, other=np.ones((M, N), np.float32)))
    assert op_types(result.model).count("Add") == op_types(model).count("Add")


def test_residuals_and_second_biases_stay():
    b = Builder()
    first = b.op("Add", b.op("Add", b.linear("x", K, K), b.weight(K)), b.weight(K))
    second = b.op("Add", b.linear(first, K, K), "x")
    third = b.linear(second, K, K)
    b.op("Add", third, third, out="y")
    result = check(b.model({"x": [M, K]}, {"y": [M, K]}), samples(M, K), layers=3, fuse=False)
    assert op_types(result.model).count("Add") == 3


def test_two_products_that_are_added_and_a_layer_whose_input_is_constant():
    b = Builder()
    b.op("Add", b.linear("x"), b.linear(b.weight(1, K)), out="y")
    result = check(b.model({"x": [M, K]}, {"y": [M, N]}), samples(M, K), layers=2)
    assert {layer.scheme for layer in result.layers} == {"w8a8"}
