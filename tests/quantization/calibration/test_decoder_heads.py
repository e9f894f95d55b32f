"""The head of a model that generates."""

import numpy as np
import pytest
from support.graphs import Builder

import mixq_onnx
from mixq_onnx.quantization.calibration import runner

WIDTH, OUTLIER = 512, 311
X = np.random.default_rng(0).standard_normal((1, 200, WIDTH), np.float32)
X[:, :-1, OUTLIER] *= 1000  # The last token doesn't show it.


def decoder(pick, cache="past", vocabulary=256, hidden=WIDTH, **options):
    b = Builder()
    x = b.op(
        "Add", "x", b.op("Mul", b.linear(b.linear(cache, WIDTH, hidden), hidden, WIDTH), b.constant(np.float32(0)))
    )
    if pick == "Gather":
        x = b.op("Unsqueeze", b.op("Gather", x, b.ints(-1), axis=1), b.ints([1]))
    else:
        x = b.op("Slice", x, b.ints([-1]), b.ints([2**62]), b.ints([1]))
    b.linear(x, WIDTH, vocabulary, name="head", out="logits")
    model = b.model({"x": [1, "tokens", WIDTH], cache: [1, 1, WIDTH]}, {"logits": [1, 1, vocabulary]})
    return mixq_onnx.quantize(model, calib=[{"x": X, cache: X[:, -1:]}] * 2, **options)


@pytest.mark.parametrize(
    ("pick", "options"), [("Gather", {}), ("Slice", {"effort": "high"}), ("Gather", {"dtype": "fp16"})]
)
def test_a_pruned_head_is_calibrated_on_every_token(pick, options, monkeypatch):
    monkeypatch.setattr(runner, "STAGE_BYTES", 1)
    model = decoder(pick, **options).model
    head = next(node for node in model.graph.node if node.name == "head")
    index = next(tensor for tensor in model.graph.initializer if tensor.name == head.input[4])
    assert OUTLIER in np.frombuffer(index.raw_data, np.int32)


@pytest.mark.parametrize(("cache", "is_quantized"), [("past", True), ("other", False)])
def test_a_head_under_a_tenth_of_the_file_counts_by_what_a_token_reads(cache, is_quantized):
    result = decoder("Gather", cache, hidden=2048)
    assert ("head" in [layer.key for layer in result.layers]) == is_quantized
