"""Tiny exports of each family: all that can fuse does, as both of PyTorch's exporters write it."""

import pytest
from support.exports import tiny_export

import mixq_onnx
from mixq_onnx.passes.fusion.counts import Fusions

# The last norm feeds no quantized layer, so it stays outside.
EXPECTED = {
    "bert": Fusions(layers=12, nodes=8, norms=4, activations=2, additions=4),
    "gpt2": Fusions(layers=8, nodes=8, norms=4, activations=2, additions=4),
    "smollm2-cache": Fusions(layers=14, nodes=8, norms=4, activations=2, additions=4),
    "t5": Fusions(layers=32, nodes=21, norms=11, activations=4, additions=10),
    "vit": Fusions(layers=12, nodes=8, norms=4, activations=2, additions=4),
    "whisper": Fusions(layers=16, nodes=11, norms=6, activations=2, additions=6),
}


@pytest.mark.parametrize("dtype", [None, "fp16"])
@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize("name", EXPECTED)
def test_everything_fuses(name, exporter, dtype):
    assert mixq_onnx.quantize(tiny_export(name, exporter), scheme="w8a16", dtype=dtype).fusions == EXPECTED[name]
