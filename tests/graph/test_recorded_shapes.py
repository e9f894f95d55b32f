"""Recorded shapes that are wrong, as exporters and editing tools leave them."""

import numpy as np
import pytest
from onnx import numpy_helper
from support.graphs import Builder, K, N, check, info, samples

from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.graph.recorded_shapes import drop_wrong_shapes
from mixq_onnx.inspection import inspect_model


@pytest.mark.parametrize("recorded", [[], [1], [3, 1], [7]], ids=str)
def test_a_constant_that_is_recorded_with_another_shape(recorded):
    b = Builder()
    sizes = b.op("Constant", value=numpy_helper.from_array(np.array([20, 10, 10])))
    b.op("Split", b.linear("x"), sizes, out=["a", "b", "c"], axis=-1)
    source = b.model({"x": ["rows", K]}, {"a": ["rows", 20], "b": ["rows", 10], "c": ["rows", 10]}, opset=21)
    reference = b.model({"x": ["rows", K]}, {"a": None, "b": None, "c": None}, opset=21)
    source.graph.value_info.append(info(sizes, recorded, np.int64))
    assert inspect_model(source).unfused() == []
    check(source, samples(9, K), reference=reference)


def broadcasting(product, addend):
    """Return a layer to which one row for each sequence is added, with these records of the two."""
    b = Builder()
    b.op("Add", b.linear("x", out="product"), b.op("Tanh", "z", out="addend"), out="y")
    model = b.model({"x": ["batch", "tokens", K], "z": ["batch", "few", N]}, {"y": ["batch", "tokens", N]})
    model.graph.value_info.extend(info(*item) for item in {"product": product, "addend": addend}.items() if item[1])
    return model


@pytest.mark.parametrize("shape", [["batch", "tokens", N], ["batch", "other", N], [1, 1, N], ["batch", N]], ids=str)
def test_equal_records_do_not_make_a_broadcast_a_residual(shape):
    feeds = samples(2, 9, K, z=np.ones((2, 1, N), np.float32))
    result = check(broadcasting(shape, shape), feeds, reference=broadcasting(None, None))
    assert result.fusions.additions == 0
    assert not [note for note in result.notes if "left out" in note]


def test_records_that_nothing_contradicts_stay():
    model = prepare(load_model(broadcasting(["batch", "tokens", N], ["batch", "other", N])))
    assert drop_wrong_shapes(model) is model
