"""Tiny random exports of each family, from both of PyTorch's exporters, through quantizing and comparing."""

import numpy as np
import onnx
import pytest
from support.feeds import save_tokenizer

import mixq_onnx
from mixq_onnx.graph.load import load_model
from mixq_onnx.models.catalog import write_model

pytestmark = pytest.mark.filterwarnings("ignore")  # Tracing warns of much that doesn't concern these models.

# The linear layers, without the output head.
LAYERS = {"bert": 12, "gpt2": 8, "smollm2-cache": 14, "t5": 32, "vit": 12, "whisper": 16}


def unseen_feed(inputs, seed):
    """Sizes that the exporter never saw, padding, and a cache that isn't empty."""
    random, sizes = np.random.default_rng(seed), {"batch": 3, "sequence": 9, "target": 4, "past": 2}
    feed = {}
    for value in inputs:
        shape = [dim.dim_value or sizes.get(dim.dim_param, 11) for dim in value.type.tensor_type.shape.dim]
        if value.name.endswith("_mask"):
            feed[value.name] = np.arange(shape[1]) < shape[1] - np.arange(shape[0])[:, None]
        elif value.name.endswith("_ids"):
            feed[value.name] = random.integers(0, 256 if "input" in value.name else 2, shape)
        else:
            feed[value.name] = random.normal(size=shape)
    return feed


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("name", LAYERS)
def test_family(name, exporter, tmp_path):
    source, output = tmp_path / "source.onnx", tmp_path / "output.onnx"
    write_model(name, source, exporter=exporter, tiny=True)
    inputs = load_model(source).inputs
    if name in ("vit", "whisper"):
        result = mixq_onnx.quantize(source, output, calib=[unseen_feed(inputs, 0)])
    else:
        (tmp_path / "text.txt").write_text("a b c d e f g\nh i j\n")
        result = mixq_onnx.quantize(source, output, calib=tmp_path / "text.txt", tokenizer=save_tokenizer(tmp_path))
    assert len(result.layers) == LAYERS[name]
    onnx.checker.check_model(output, full_check=True)
    comparison = mixq_onnx.compare(source, output, [unseen_feed(inputs, 1)], min_snr=30, layers=True)
    assert comparison.failures == ()
    assert all(0 < layer.own_error < 0.02 for layer in comparison.layers)
    assert len(comparison.layers) == LAYERS[name]


def test_an_fp16_export_has_half_the_bytes_and_the_same_answers(tmp_path):
    for dtype in ("fp32", "fp16"):
        write_model("gpt2", tmp_path / dtype, dtype=dtype, exporter="torchscript", tiny=True)
    feeds = [unseen_feed(load_model(tmp_path / "fp32").inputs, 0)]
    comparison = mixq_onnx.compare(tmp_path / "fp32", tmp_path / "fp16", feeds, min_snr=50)
    assert comparison.passed
    assert comparison.quantized_bytes < 0.6 * comparison.source_bytes
