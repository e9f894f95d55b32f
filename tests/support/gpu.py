"""Marks and checks for tests of the kernels."""

import numpy as np
import pytest

from mixq_onnx.plugins.launch.driver import current_gpu, why_no_gpu
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.resident import Resident

needs_gpu = pytest.mark.skipif(why_no_gpu() is not None, reason=why_no_gpu() or "")


def skip_unless(capability, exactly=False):
    actual = current_gpu().capability
    if actual < capability or (exactly and actual != capability):
        pytest.skip(f"needs sm_{capability}, and this GPU is sm_{actual}")


def every_tactic(node):
    """Return the kernels that some number of rows would get, on this GPU and on an older one."""
    gpu = current_gpu()
    return {
        node.candidates(rows, architecture, gpu.multiprocessors)[0]
        for rows in node.row_bounds
        for architecture in (80, gpu.capability)
    }


def resident(case):
    return Resident(LinearNode.packed(case.op, case.packed), case.packed.arrays)


def assert_matches(case, feed, actual, weight_only):
    """Every element, against its row's largest value."""
    tolerance = {"float16": 2e-3, "bfloat16": 1.2e-2, "float32": 2e-3}[case.packed.dtype.name]
    if case.op.rows and not weight_only:
        fused = hasattr(case.op, "fusion") or case.op.rotated  # The last bit of z can move a code to its neighbour.
        tolerance += {"int8": 4e-3 * fused, "e4m3": 4e-3 + 2e-2 * fused}[case.op.rows.name]
        tolerance += 2e-3 * (case.op.rotated and case.packed.dtype == np.float16)  # It is rounded at each step.
    for name, expected in case.op.evaluate(feed, case.packed, weight_only=weight_only).items():
        assert actual[name].shape == expected.shape
        error = np.abs(actual[name].astype(np.float64) - expected) / np.abs(expected).max(-1, keepdims=True)
        assert error.max(initial=0) <= tolerance, f"{name} at {np.unravel_index(error.argmax(), error.shape)}"
