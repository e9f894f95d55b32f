"""The ops that pack tokens: their functions and their kernels against their references."""

import numpy as np
import pytest
from support.attending import MASK
from support.gpu import needs_gpu
from support.graphs import run
from support.layers import op_model

import mixq_onnx
from mixq_onnx.ops.packing import MoveRows, TokenOrder

MASKS = [MASK, MASK[:1, :1], np.random.default_rng(0).random((70, 131)) < 0.1, np.tri(45, 300, 7), MASK[:0]]


def cases(mask, dtype, width):
    """Yield each op with a feed."""
    real, random = {"real": mask.astype(np.int32)}, np.random.default_rng(1)
    yield from ((op, real) for op in TokenOrder.variants())
    indices = TokenOrder().reference(real)
    for batch in (len(mask), 1):
        x = random.normal(size=(batch, mask.shape[1], width)).astype(dtype)
        yield MoveRows(unpacks=False), {"x": x, "order": indices["order"]}
    x = random.normal(size=(indices["count"][0], width)).astype(dtype)
    yield MoveRows(unpacks=True), {"x": x, "places": indices["places"]}


def assert_equal(op, feed, outputs):
    for actual, expected in zip(outputs, op.reference(feed).values(), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def test_trimming_keeps_every_token_in_its_place():
    assert np.diff(TokenOrder(trims=True).reference({"real": MASK})["offsets"]).tolist() == [7, 4, 7, 7, 7, 7]
    assert np.diff(TokenOrder().reference({"real": MASK})["offsets"]).tolist() == [7, 4, 4, 4, 1, 0]


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize("mask", MASKS[:-1], ids=lambda mask: str(mask.shape))
def test_each_function_computes_the_reference(mask, opset):
    for op, feed in cases(mask, np.float16, 3):
        assert_equal(op, feed, run(op_model(op, feed, np.float16, opset), [feed])[0])


@needs_gpu
@pytest.mark.parametrize(("dtype", "width"), [(np.float16, 768), (np.float16, 3), (np.float32, 20), (np.float32, 1)])
def test_each_kernel_computes_the_reference(dtype, width):
    sessions = {}
    for op, feed in (case for mask in MASKS for case in cases(mask, dtype, width)):
        sessions[op] = sessions.get(op) or mixq_onnx.session(op_model(op, feed, dtype, 18))
        assert_equal(op, feed, sessions[op].run(None, feed))
