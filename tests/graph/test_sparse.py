"""Sparse tensors are read as the dense ones that they stand for."""

import numpy as np
import pytest
from onnx import helper, numpy_helper
from support.graphs import Builder, K, N, check, info, samples

import mixq_onnx
from mixq_onnx import MixQError


def sparse(b, name, *shape, coordinates=False):
    dense = b.values(*shape) * (b.random.random(shape) < 0.3)
    indices = np.argwhere(dense) if coordinates else np.flatnonzero(dense)
    values = numpy_helper.from_array(dense[dense != 0], name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(indices), shape)


@pytest.mark.parametrize("dtype", [None, "fp16"])
@pytest.mark.parametrize("place", ["initializer", "coordinates", "constant", "branch"])
def test_a_sparse_weight_and_bias_are_quantized(place, dtype):
    top = Builder()
    b = top.scope() if place == "branch" else top
    tensors = [sparse(b, "w", K, N, coordinates=place == "coordinates"), sparse(b, "bias", N), sparse(b, "gain", N)]
    if place == "constant":
        for tensor in tensors:
            b.op("Constant", sparse_value=tensor, out=tensor.values.name)
    y = b.op("Mul", b.op("Add", b.op("MatMul", "x", "w"), "bias"), "gain")
    if place == "branch":
        then, other = b.graph({}, {y: [9, N]}), top.scope()
        then.sparse_initializer.extend(tensors)
        y = top.op(
            "If", "flag", then_branch=then, else_branch=other.graph({}, {other.op("Neg", other.weight(9, N)): [9, N]})
        )
    source = top.model({"x": [9, K], "flag": info("flag", [], bool)}, {y: [9, N]})
    if place in ("initializer", "coordinates"):
        source.graph.sparse_initializer.extend(tensors)
    result = check(source, samples(9, K, flag=True), dtype=dtype)
    assert "w" not in [tensor.name for tensor in result.model.graph.initializer]


@pytest.mark.parametrize("indices", [[0, K * N], [-1, 0], [0], [[0, 0, 0], [0, 0, 1]], [[0, 0], [0, N]]])
def test_indices_that_do_not_fit_are_refused(indices):
    b = Builder()
    source = b.model({"x": [9, K]}, {b.op("MatMul", "x", "w"): [9, N]})
    parts = numpy_helper.from_array(b.values(2), "w"), numpy_helper.from_array(np.array(indices))
    source.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [K, N]))
    with pytest.raises(MixQError, match="damaged: the indices of sparse tensor 'w'"):
        mixq_onnx.quantize(source, scheme="w8a16")


def test_a_sample_may_set_an_input_whose_default_is_sparse():
    b = Builder()
    b.op("Add", b.linear("x"), "bias", out="y")
    source = b.model({"x": [9, K], "bias": [N]}, {"y": [9, N]})
    source.graph.sparse_initializer.append(sparse(b, "bias", N))
    feeds = [*samples(9, K), *samples(9, K, bias=b.values(N))]
    assert mixq_onnx.compare(source, check(source, feeds).model, feeds).outputs["y"].cosine > 0.999
