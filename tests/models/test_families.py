"""Tiny random exports of each family, from both of PyTorch's exporters, through quantizing, comparing and exporting."""

import numpy as np
import onnx
import pytest
from support.exports import tiny_export
from support.feeds import save_tokenizer

import mixq_onnx
from mixq_onnx.graph.load import load_model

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
    source, output = tiny_export(name, exporter), tmp_path / "output.onnx"
    inputs = load_model(source).inputs
    if name in ("vit", "whisper"):
        result = mixq_onnx.quantize(source, output, calib=[unseen_feed(inputs, 0)])
    else:
        (tmp_path / "text.txt").write_text("a b c d e f g\nh i j\n")
        result = mixq_onnx.quantize(source, output, calib=tmp_path / "text.txt", tokenizer=save_tokenizer(tmp_path))
    # A model with a cache gets its head quantized, which PyTorch's default exporter doesn't name as one.
    unnamed_heads = (name, exporter) == ("smollm2-cache", "dynamo")
    assert sum("lm_head" not in layer.key for layer in result.layers) == LAYERS[name] + unnamed_heads
    onnx.checker.check_model(output, full_check=True)
    comparison = mixq_onnx.compare(source, output, [unseen_feed(inputs, 1)], min_snr=30, layers=True)
    assert comparison.failures == ()
    assert all(0 < layer.own_error < 0.02 for layer in comparison.layers)
    assert len(comparison.layers) == len(result.layers)
    (native,) = mixq_onnx.export_native(output, tmp_path / "native.onnx").files
    onnx.checker.check_model(native, full_check=True)
    assert mixq_onnx.compare(source, native, [unseen_feed(inputs, 1)], min_snr=30).failures == ()


@pytest.mark.parametrize("option", ["fuse_attention", "remove_padding"])
def test_fused_attention_changes_no_layers_error(option):
    source = tiny_export("bert", "torchscript")
    feeds = [unseen_feed(load_model(source).inputs, 0)]
    models = (mixq_onnx.quantize(source, calib=feeds, **{option: on}).model for on in (False, True))
    expected, actual = (
        {layer.name: layer.accumulated_error for layer in mixq_onnx.compare(source, model, feeds, layers=True).layers}
        for model in models
    )
    assert actual == pytest.approx(expected, rel=0.05)


def test_an_fp16_export_has_half_the_bytes_and_the_same_answers():
    full, half = tiny_export("gpt2", "torchscript"), tiny_export("gpt2", "torchscript", "fp16")
    comparison = mixq_onnx.compare(full, half, [unseen_feed(load_model(full).inputs, 0)], min_snr=50)
    assert comparison.passed
    assert comparison.quantized_bytes < 0.6 * comparison.source_bytes
