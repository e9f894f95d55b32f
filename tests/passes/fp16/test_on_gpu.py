"""Converted models on a GPU, where every 16-bit value really has 16 bits."""

import pytest
from support.exports import tiny_export
from support.gpu import needs_gpu
from support.graphs import error, run, samples
from support.overflowing import WIDTH, padded_attention, pooled, t5_like, texts

import mixq_onnx

pytestmark = needs_gpu


def error_on_gpu(source, unseen, **options):
    session = mixq_onnx.session(mixq_onnx.quantize(source, **options).model)
    return error(run(source, unseen), [session.run(None, feed) for feed in unseen])


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("way", ["a sum over a count", "a product", "a layer before the count"])
def test_a_pooling_over_many_more_tokens_than_calibration_saw(way, dtype):
    unseen = [*texts(512, count=1, seed=1), *texts(8192, count=1, seed=2)]
    assert error_on_gpu(pooled(way), unseen, calib=texts(6, count=8), dtype=dtype) < 0.05


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("scheme", ["w8a8", "w8a16"])
def test_a_stream_past_the_limit_of_fp16(scheme, dtype, caplog):
    unseen = [*samples(1, WIDTH, seed=2), *samples(300, WIDTH, seed=3)]
    assert error_on_gpu(t5_like(), unseen, calib=samples(40, WIDTH, count=8), scheme=scheme, dtype=dtype) < 0.08
    assert not caplog.records


def test_attention_in_bf16():
    assert error_on_gpu(padded_attention(gain=0.3), texts(70, 100, seed=1), calib=texts(6, 8), dtype="bf16") < 0.05


@pytest.mark.parametrize("name", ["bert", "gpt2", "smollm2-cache", "t5", "vit"])
def test_a_bf16_model_finds_a_cuda_kernel_for_every_node(name, caplog):
    mixq_onnx.session(mixq_onnx.quantize(tiny_export(name, "torchscript"), scheme="w8a16", dtype="bf16").model)
    assert "for want of a CUDA kernel" not in caplog.text
