"""The decoder of `mixq bench --suite model`, small and on the CPU."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from mixq_onnx import MixQError
from mixq_onnx.execution.cuda import for_kernels
from mixq_onnx.graph.load import load_model
from mixq_onnx.models.benchmarks.decoder import check_answers, contenders
from mixq_onnx.models.decoder import Decoder
from mixq_onnx.ops import Linear

DECODER = Decoder(layers=2, width=128, intermediate=256, heads=2, vocabulary=100)


def test_every_contender_computes_the_same_model(tmp_path):
    files, feed = contenders(DECODER, tmp_path), DECODER.feed(1, 5, 0)
    outputs = {
        name: ort.InferenceSession(file, providers=["CPUExecutionProvider"]).run(None, feed)[0]
        for name, file in files.items()
    }
    expected = outputs.pop("fp16")
    for name, actual in outputs.items():
        assert not np.array_equal(actual, expected)
        check_answers(actual, expected, name, "a test")
    assert sum(isinstance(node.op, Linear) for node in for_kernels(load_model(files["w8a8"]))[1]) == 8


def test_no_two_layers_share_an_initializer(tmp_path):
    graph = onnx.load(DECODER.write(DECODER.block(), tmp_path / "model.onnx")).graph
    weights = [node.input[1] for node in graph.node if node.op_type == "MatMul"]
    assert len(set(weights)) == len(weights) == 2 * 5 + 1


@pytest.mark.parametrize("value", [-1, np.nan])
def test_one_wrong_token_fails_the_check(value):
    actual = np.ones((3, 50, 8), np.float16)
    actual[2, 7] = value
    with pytest.raises(MixQError, match="w8a8 gave a wrong result"):
        check_answers(actual, np.ones_like(actual), "w8a8", "a test")
