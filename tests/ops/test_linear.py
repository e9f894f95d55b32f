"""Each op's ONNX function against its reference, and the reference against the float layer."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support.layers import PLAIN_OPS, node_model, relative_error

from mixq_onnx.ops import Linear
from mixq_onnx.plugins.launch.cases import random_case


def in_stock_runtime(model, x):
    onnx.checker.check_model(model, full_check=True)
    return ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(None, {"x": x})[0]


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("n", "k", "outliers"), [(1, 1, 0), (24, 256, 0), (7, 333, 5)])
@pytest.mark.parametrize("op", PLAIN_OPS, ids=lambda op: op.name)
def test_the_function_computes_the_reference(op, n, k, outliers, dtype):
    case = random_case(op, n, k, outliers, dtype)
    x = case.inputs(2, 9, unseen=3)
    y = in_stock_runtime(node_model(case.op, case.packed), x)
    assert y.dtype == dtype
    assert relative_error(y, case.op.reference(x, case.packed)) < 4 * np.finfo(dtype).resolution


@pytest.mark.parametrize("op", PLAIN_OPS, ids=lambda op: op.name)
def test_the_function_holds_in_every_opset_and_for_no_rows(op):
    case = random_case(op, 8, 70, 3, np.float32, group_size=32)
    for opset in range(case.op.min_opset, 24):
        model, x = node_model(case.op, case.packed, opset=opset), case.inputs(1, 5, unseen=2)
        assert relative_error(in_stock_runtime(model, x), case.op.reference(x, case.packed)) < 1e-5
        assert in_stock_runtime(model, x[:, :0]).shape == (1, 0, 8)


@pytest.mark.parametrize(
    ("scheme", "limit"), [("w8a8", 0.003), ("w8a16", 0.002), ("fp8", 0.009), ("w4a16", 0.025), ("w4a8", 0.025)]
)
def test_the_reference_is_close_to_the_float_layer(scheme, limit):
    case = random_case(Linear(scheme), 64, 500, 32, np.float32)
    x = case.inputs(40)
    assert relative_error(case.op.reference(x, case.packed), x @ case.weight.T + case.bias) < limit


def test_spare_slots_cut_the_error_of_unseen_outliers():
    errors = []
    for op in (Linear("w8a8"), Linear("w8a8", dynamic=True)):
        case = random_case(op, 64, 1024, 16, np.float32)
        x = case.inputs(40, unseen=4)
        errors.append(relative_error(op.reference(x, case.packed), x @ case.weight.T + case.bias))
    assert errors[0] > 3 * errors[1]
