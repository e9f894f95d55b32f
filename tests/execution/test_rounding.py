"""On a CPU, a 16-bit model is rounded between its nodes as its file says."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from support.graphs import BF16, Builder, K, N, info, samples

import mixq_onnx
from mixq_onnx.data import load_feeds
from mixq_onnx.execution.runner import on_cpu
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.quantization.calibration.runner import StagedRun


def whole(model, feed):
    return on_cpu(model).run(feed)["y"]


def in_stages(model, feed):
    return StagedRun(model, load_feeds([feed], model.inputs), keep=1).run().outputs(0)["y"]


def there_and_back(b, x, op_types, number):
    return b.op(op_types[1], b.op("Transpose", b.op(op_types[0], x, b.number(number))), b.number(number))


@pytest.mark.parametrize("run", [whole, in_stages])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("dtype", "op_types", "number", "expected"),
    [
        (np.float16, ("Mul", "Div"), 1000, [1, 3, np.inf]),
        (np.float16, ("Add", "Sub"), 2048, [0, 4, 100]),
        (BF16, ("Add", "Sub"), 256, [0, 4, 100]),
    ],
)
def test_each_value_is_rounded_and_may_overflow(run, nested, dtype, op_types, number, expected):
    b = Builder(dtype)
    if nested:
        then, otherwise = (s.graph({}, {there_and_back(s, "x", op_types, number): [3]}) for s in (b.scope(), b.scope()))
        b.op("If", "flag", then_branch=then, else_branch=otherwise, out="y")
    else:
        b.op("Identity", there_and_back(b, "x", op_types, number), out="y")
    model = prepare(load_model(b.model({"x": [3], "flag": info("flag", [], bool)}, {"y": [3]})))
    assert run(model, {"x": np.array([1, 3, 100], dtype), "flag": np.array(True)}).tolist() == expected


@pytest.mark.parametrize("run", [whole, in_stages])
def test_a_quantized_layer_overflows_as_in_the_reference_evaluator(run):
    b = Builder(np.float16)
    b.op("Div", b.op("Mul", b.linear("x"), b.number(4)), b.number(1000), out="y")
    quantized = mixq_onnx.quantize(b.model({"x": [9, K]}, {"y": [9, N]}), scheme="w8a16").model
    feed = {"x": samples(9, K, dtype=np.float16)[0]["x"] * np.float16(10_000)}
    with np.errstate(over="ignore"):
        (expected,) = ReferenceEvaluator(onnx.inliner.inline_local_functions(quantized)).run(None, feed)
    assert 0 < np.isinf(expected).mean() < 1
    np.testing.assert_allclose(run(prepare(load_model(quantized)), feed), expected, rtol=2e-3)
