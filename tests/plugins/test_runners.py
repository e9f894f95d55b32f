"""`mixq compare` on the GPU backends."""

from dataclasses import asdict

import numpy as np
import pytest
from support.gpu import needs_gpu
from support.graphs import chain, samples, small_decoder

import mixq_onnx
from mixq_onnx.execution import runners
from mixq_onnx.ops import Packed
from mixq_onnx.plugins.launch.driver import why_no_gpu


class OnTheCpu:
    """Stands in for a node on the GPU, to test all that is around the kernels."""

    def __init__(self, node, stored):
        self.node, self.stored = node, stored

    def run(self, feed):
        op, options = self.node.op, asdict(self.node.spec)
        outputs = op.evaluate(feed, Packed(self.stored, options)) if self.stored else {"y": op.reference(feed, options)}
        return {name: array.astype(self.node.spec.numpy_type) for name, array in outputs.items()}


@pytest.mark.parametrize("gpu", [pytest.param(True, marks=needs_gpu), False])
@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"fuse_attention": True}], ids=str)
def test_a_decoder_on_the_cuda_backend(options, gpu, tmp_path, monkeypatch):
    if not gpu:
        monkeypatch.setattr(runners, "Resident", OnTheCpu)
        monkeypatch.setattr(runners, "current_gpu", lambda: None)
    source = small_decoder(tmp_path)
    quantized = mixq_onnx.quantize(source, calib=tmp_path / "calib", **options).model
    (output,) = mixq_onnx.compare(source, quantized, tmp_path / "eval", backend="cuda").outputs.values()
    assert 0.999 <= output.cosine < 1


@pytest.mark.skipif(not why_no_gpu(), reason="needs a machine without a GPU")
@pytest.mark.parametrize("backend", ["cuda", "trt"])
def test_without_a_gpu_no_other_backend_stands_in(backend):
    source, feeds = chain(dtype=np.float16), samples(4, 64, dtype=np.float16)
    with pytest.raises(mixq_onnx.MixQError, match="no usable NVIDIA GPU"):
        mixq_onnx.compare(source, mixq_onnx.quantize(source, calib=feeds).model, feeds, backend=backend)
