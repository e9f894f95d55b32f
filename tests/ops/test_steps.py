"""The small ops of a step of generating: their functions and their kernels against their references."""

import numpy as np
import pytest
from support.gpu import needs_gpu
from support.graphs import run
from support.layers import op_model

from mixq_onnx.ops.steps import LastPositions, LastToken, SwitchedPositions
from mixq_onnx.plugins.launch.compiler import compile_with_log
from mixq_onnx.plugins.launch.resident import Resident
from mixq_onnx.plugins.launch.steps import StepNode, StepSpec

OPS = LastPositions(), LastToken(), SwitchedPositions()
CASES = (5, [5, 1, 3], 8), (1, [7, 9], 8), (1, [8], 8), (4, [12], 1030), (3000, [3000, 0], 3)
LIMIT = 8


def values_for(op, tokens, lengths, width):
    lengths, x = np.array(lengths), np.random.default_rng(0).normal(size=(len(lengths), tokens, width))
    values = {"x": np.float16(x), "ids": np.zeros(x.shape[:2], np.int64), "last_positions": np.int32(lengths - 1)}
    values["mask"] = (np.arange(lengths.max() + 2) < lengths[:, None]).astype(np.int64)
    return {name: values[name] for name in op.inputs}, dict.fromkeys(op.options, LIMIT)


def test_positions_switch_for_the_whole_batch_once_a_text_is_longer_than_the_limit():
    op = SwitchedPositions()
    found = [op.reference(feed | options)["y"] for feed, options in (values_for(op, 1, [3, n], 1) for n in (8, 9))]
    assert np.array(found).tolist() == [[[2], [7]], [[10], [16]]]


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_each_function_computes_the_reference(op):
    for feed, options in (values_for(op, *case) for case in CASES):
        ((actual,),) = run(op_model(op, feed, np.float16, 13, **options), [feed])
        np.testing.assert_array_equal(actual, op.reference(feed | options)["y"], strict=True)


def test_the_kernels_compile_without_spills():
    node = StepNode(StepSpec(LastToken().name, 10))
    (source,) = node.sources(node.candidates(1, 80, 1))
    assert compile_with_log(source, 80)[1].count(" 0 bytes stack frame, 0 bytes spill stores") == len(OPS)


@needs_gpu
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_each_kernel_computes_the_reference(op):
    for feed, options in (values_for(op, *case) for case in CASES):
        actual = Resident(StepNode(StepSpec(op.name, 10, **options)), {}).run(feed)["y"]
        np.testing.assert_array_equal(actual, op.reference(feed | options)["y"], strict=True)
