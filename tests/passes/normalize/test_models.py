"""Whole models in ONNX Runtime's own ops end with the same MixQ nodes as plain ones."""

import json
from collections import Counter
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
from support.graphs import error, op_types, run

import mixq_onnx
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.models.decoder import Decoder
from mixq_onnx.models.encoder import Encoder
from mixq_onnx.passes.linear.find import find_layers
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.quantization.calibration import saved
from mixq_onnx.quantization.calibration.statistics import ColumnCollector

ENCODER, DECODER = Encoder(2, 64, 2), Decoder(layers=2, width=64, intermediate=128, heads=2, vocabulary=100)
PLAIN, FUSED = ENCODER.models()
FEEDS = [ENCODER.feed(2, 9) | {"attention_mask": np.array([[1] * 9, [1] * 4 + [0] * 5])}]


def ours(model):
    return Counter(op_type for op_type in op_types(model) if op_type.startswith("MixQ"))


@pytest.fixture
def decoder(tmp_path):
    source = DECODER.write(DECODER.block(), tmp_path / "source.onnx")
    return source, mixq_onnx.quantize(source, calib=[DECODER.feed(1, 9, 0)], outliers=0).model


@pytest.mark.parametrize("fuse_attention", [False, True])
def test_an_optimized_encoder(fuse_attention):
    plain, fused = (mixq_onnx.quantize(m, calib=FEEDS, fuse_attention=fuse_attention).model for m in (PLAIN, FUSED))
    assert ours(fused) == ours(plain)
    assert all(node.domain != "com.microsoft" for node in fused.graph.node)
    comparison = mixq_onnx.compare(FUSED, fused, FEEDS, layers=True, min_cosine=0.9995)
    assert (comparison.passed, len(comparison.layers)) == (True, 8)


def test_a_decoder_keeps_its_attention_and_its_layers_take_in_the_norms(decoder):
    _, quantized = decoder
    assert op_types(quantized).count("GroupQueryAttention") == 2
    assert sum(count for op_type, count in ours(quantized).items() if "AddRmsNorm" in op_type) == 4


def test_a_decoders_native_export_has_standard_ops_alone(decoder, tmp_path):
    mixq_onnx.export_native(decoder[1], tmp_path / "native.onnx")
    native, feeds = onnx.load(tmp_path / "native.onnx"), [DECODER.feed(1, 5, 3), DECODER.feed(2, 1, 6)]
    assert all(onnx.defs.has(node.op_type, node.domain) for node in native.graph.node)
    assert error(*([outputs[:1] for outputs in run(model, feeds)] for model in (decoder[0], native))) < 0.02


@pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="needs TensorRT-RTX's builder")
def test_a_decoder_builds_into_an_engine(decoder):
    cache = "layer0.past_key:1x2x0x32:1x2x4x32:1x2x8x32"
    shapes = ["input_ids:1x1:1x1:1x2", cache, "total_length:1:5:10"]
    assert mixq_onnx.build(decoder[1], shapes=shapes, architectures=[89]).plugin_layers == 8


def test_a_plan_and_statistics_of_version_1_know_no_layer_inside_attention(tmp_path, monkeypatch):
    old = [layer for layer in find_layers(prepare(load_model(FUSED))) if isinstance(layer, Layer)]
    plan = {"format": "mixq-plan", "version": 1, "layers": {layer.key: {"scheme": "w8a16"} for layer in old}}
    (tmp_path / "plan").write_text(json.dumps(plan))
    assert len(mixq_onnx.quantize(FUSED, plan=tmp_path / "plan").layers) == len(old) == 6
    with monkeypatch.context() as patch:
        patch.setattr(saved, "VERSION", 1)
        saved.save_statistics(tmp_path / "stats", {layer.key: ColumnCollector(layer.k).stats for layer in old}, old)
    assert Counter(x.scheme for x in mixq_onnx.quantize(FUSED, stats=tmp_path / "stats").layers) == {
        "w8a8": 6,
        "w8a16": 2,
    }
