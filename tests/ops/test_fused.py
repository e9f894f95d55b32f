import numpy as np
import onnx
import onnxruntime as ort
import pytest
from support.layers import node_model, relative_error

from mixq_onnx.ops import Linear
from mixq_onnx.ops.fusion import fusions
from mixq_onnx.plugins.launch.cases import random_case


@pytest.mark.parametrize(("scheme", "dtype", "limit"), [("w8a8", np.float32, 1e-3), ("w4a16", np.float16, 2e-3)])
@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize("fusion", fusions(), ids=lambda fusion: fusion.name)
def test_the_function_computes_the_reference(fusion, opset, scheme, dtype, limit):
    case = random_case(Linear(scheme, fusion), 24, 70, 5, dtype)
    model, feed = node_model(case.op, case.packed, opset=opset), case.feed(2, 9)
    onnx.checker.check_model(model, full_check=True)
    outputs = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(None, feed)
    for actual, expected in zip(outputs, case.op.evaluate(feed, case.packed).values(), strict=True):
        assert relative_error(actual, expected) < limit
