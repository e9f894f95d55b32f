"""A wide node is measured in pieces."""

import numpy as np
import pytest
from support.graphs import op_types, run
from support.layers import node_model

from mixq_onnx.graph.load import load_model
from mixq_onnx.ops import Linear
from mixq_onnx.ops.fusion import Fusion
from mixq_onnx.ops.prologues import LAYER_NORM
from mixq_onnx.plugins.launch.cases import random_case
from mixq_onnx.quantization.calibration import wide_layers

OPS = [
    *(Linear("w8a8", rotated=True), Linear("w4a8", dynamic=True)),
    *(Linear("w4a16", Fusion(residual=True)), Linear("w8a8", Fusion(LAYER_NORM, True, "sum"))),
]


@pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
def test_the_pieces_give_the_values_of_the_whole(op, monkeypatch):
    monkeypatch.setattr(wide_layers, "MOST_WEIGHTS", 40 * 64)
    case = random_case(op, 100, 64, 3, np.float32)
    whole, feeds = node_model(op, case.packed), [case.feed(2, 3)]
    pieces = wide_layers.in_pieces(load_model(whole)).to_proto()
    assert op_types(pieces).count(op.name) == 3
    for actual, expected in zip(run(pieces, feeds)[0], run(whole, feeds)[0], strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
