"""`mixq compare` on the GPU backends."""

import numpy as np
import pytest
from support.gpu import needs_gpu
from support.graphs import chain, samples, small_decoder

import mixq_onnx
from mixq_onnx.plugins.driver import why_no_gpu


@needs_gpu
@pytest.mark.parametrize("options", [{}, {"fuse": False}, {"fuse_attention": True}], ids=str)
def test_a_decoder_through_the_kernels(options, tmp_path):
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
