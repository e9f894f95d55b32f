"""A model with ops from the user's own library, for which onnxruntime-extensions stands in."""

import pytest
from onnx import helper, save
from onnxruntime_extensions import get_library_path
from support.command import run_mixq
from support.graphs import Builder, samples, save_samples

import mixq_onnx


def with_own_op():
    b = Builder()
    negative, positive = b.op("NegPos", b.linear("x", 64, 64), out=["negative", "positive"], domain="ai.onnx.contrib")
    b.linear(b.op("Sub", positive, negative), 64, 64, out="y")
    model = b.model({"x": ["rows", 64]}, {"y": ["rows", 64]})
    model.opset_import.append(helper.make_opsetid("ai.onnx.contrib", 1))
    return model


def test_the_library_serves_calibration_and_comparison(tmp_path, capsys):
    save(with_own_op(), source := tmp_path / "model.onnx")
    data, library = save_samples(tmp_path / "data", samples(9, 64)), ("--op-library", get_library_path())
    quantized = run_mixq(capsys, "quantize", source, "-o", tmp_path / "q.onnx", "--calib", data, *library)
    assert "Replaced 2 layers" in quantized.out
    assert "matches the source" in quantized.out
    assert run_mixq(capsys, "compare", source, tmp_path / "q.onnx", "--data", data, "--layers", *library).code == 0


def test_the_library_is_given_to_one_call_only():
    assert mixq_onnx.quantize(with_own_op(), calib=samples(9, 64), op_library=get_library_path()).outputs
    with pytest.raises(mixq_onnx.MixQError, match=r"NegPos.*--op-library"):
        mixq_onnx.quantize(with_own_op(), calib=samples(9, 64))


def test_a_file_that_is_no_library_is_named(tmp_path):
    with pytest.raises(mixq_onnx.MixQError, match=r"ops\.so: no such file"):
        mixq_onnx.quantize(with_own_op(), scheme="w8a16", op_library=tmp_path / "ops.so")
    (tmp_path / "ops.so").write_text("text")
    with pytest.raises(mixq_onnx.MixQError, match=r"can't load .*ops\.so"):
        mixq_onnx.quantize(with_own_op(), scheme="w8a16", op_library=tmp_path / "ops.so")
