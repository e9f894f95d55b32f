"""Marks and checks for tests of the kernels."""

import re

import numpy as np
import pytest

from mixq_onnx.plugins.launch.cases import row_errors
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
    for name, expected in case.op.evaluate(feed, case.packed, weight_only=weight_only).items():
        assert actual[name].shape == expected.shape
        errors = row_errors(actual[name], expected)
        assert errors.max(initial=0) <= case.tolerance(weight_only), f"{name} in row {errors.argmax()}"


def spilled_bytes(log):
    """Return the bytes of registers that the compiler's log says a thread stores to memory."""
    return int(re.search(r"(\d+) bytes spill stores", log)[1])


def check_counted(case, tactic, rows, count, tokens):
    """Check the first `tokens` rows of a counted layer, whose others are NaN. Return y, which starts as zeros."""
    x = case.inputs(rows)
    x[tokens:] = np.nan
    layer = resident(case)
    placed = layer.place({"x": x, "count": np.array([count], np.int32)})
    placed.buffers["y"].fill(0)
    y = layer.run_placed(placed, tactic)["y"]
    assert_matches(case, {"x": x[:tokens]}, {"y": y[:tokens]}, weight_only=False)
    return y
