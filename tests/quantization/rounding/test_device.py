"""Rounding on PyTorch's tensors, which is how it uses a GPU."""

import numpy as np
import pytest
import torch
from support.gpu import needs_gpu
from support.graphs import chain, error, run, samples

import mixq_onnx
from mixq_onnx.quantization import quantizer
from mixq_onnx.quantization.planning.choice import Choice
from mixq_onnx.quantization.rounding import moments, packing
from mixq_onnx.support.arrays import on_device


@pytest.fixture
def as_if_on_a_gpu(monkeypatch):
    """A tensor on the CPU mixes freely with NumPy's arrays. One on a GPU doesn't, so here that fails too."""

    def refuse(*_, **__):
        raise AssertionError("a tensor met a NumPy array")

    def strict(operator):
        return lambda own, other: refuse() if isinstance(other, np.ndarray) else operator(own, other)

    monkeypatch.setattr(torch.Tensor, "__array__", refuse)
    for name in (f"__{kind}{sign}__" for sign in ("add", "sub", "mul", "truediv") for kind in ("", "i")):
        monkeypatch.setattr(torch.Tensor, name, strict(getattr(torch.Tensor, name)))
    monkeypatch.setattr(torch.Tensor, "cpu", lambda own: own.to("cpu", copy=True))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("scheme", ["w8a8", "fp8", "w4a16"])
@pytest.mark.parametrize("effort", ["normal", "high"])
def test_it_loses_as_little_as_with_numpy(effort, scheme, device, monkeypatch, request):
    monkeypatch.setattr(quantizer, "_WORTH_A_GPU", 0)
    monkeypatch.setattr(packing, "_WIDE", 256)
    if device == "cpu":
        request.getfixturevalue("as_if_on_a_gpu")
    source, mixing = chain(2, 300), np.random.default_rng(0).standard_normal((300, 300), np.float32)
    feeds = [{"x": feed["x"] * 0.9 ** np.arange(300, dtype=np.float32) @ mixing} for feed in samples(800, 300)]

    def loss(chosen):
        monkeypatch.setattr(quantizer, "matrix_device", lambda: chosen)
        result = mixq_onnx.quantize(source, calib=feeds[1:], scheme=scheme, effort=effort, outliers=8)
        return error(run(source, feeds[:1]), run(result.model, feeds[:1]))

    assert loss(device) == pytest.approx(loss(None), rel=0.03)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize(("scheme", "rotate"), [("w8a16", True), ("w8a16", False), ("w4a16", False)])
def test_the_nearest_levels_are_those_of_numpy(scheme, rotate, device, as_if_on_a_gpu):
    op, weight = Choice(scheme, rotate=rotate).op, np.random.default_rng(0).standard_normal((131, 40), np.float32).T
    here, there = (op.pack(on_device(weight, on), None, np.array([], int), np.float32).arrays for on in (None, device))
    for name, array in here.items():
        assert (there[name].dtype, there[name].flags.c_contiguous) == (array.dtype, True)
        assert np.isclose(there[name], array).mean() > 0.999 if array.size else there[name].shape == array.shape


def test_a_gpu_that_is_too_small_is_named_with_the_way_out(monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(quantizer, "matrix_device", lambda: "cpu")
    monkeypatch.setattr(moments, "zeros", exhausted)
    with pytest.raises(mixq_onnx.MixQError, match=r"too little free memory.*CUDA_VISIBLE_DEVICES"):
        mixq_onnx.quantize(chain(1, 128), calib=samples(50, 128), effort="high")
