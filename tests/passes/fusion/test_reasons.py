"""Fusion gives a reason for each match that it declines, for a float model as for its quantized form."""

import numpy as np
import onnx
import pytest
from support.command import run_mixq
from support.fusing import X, Y, feed_for, gelu, layer_norm, number, silu
from support.graphs import Builder, K

import mixq_onnx
from mixq_onnx.inspection import inspect_model


def model_of(before, **others):
    b = Builder()
    return b.model({"x": X, **others}, {b.op("MatMul", before(b), b.weight(K, Y[-1]), name="fc"): Y})


def rms_norm(b, axis):
    mean = b.op("ReduceMean", b.op("Mul", "x", "x"), axes=[axis])
    return b.op("Div", "x", b.op("Sqrt", b.op("Add", mean, number(b, 1e-5))))


def reasons(model, **options):
    return [(match.kind, match.key, match.reason) for match in inspect_model(model, **options).unfused()]


@pytest.mark.parametrize(
    ("before", "kind", "reason"),
    [
        (lambda b: layer_norm(b, "x", axis=1), "norm", "last axis alone"),
        (lambda b: rms_norm(b, 1), "norm", "last axis alone"),
        (lambda b: b.op("LayerNormalization", "x", "z"), "norm", "not a constant"),
        (lambda b: b.op("Add", rms_norm(b, -1), b.weight(K)), "norm", "RMSNorm with a bias"),
        (lambda b: b.op("Elu", "x"), "activation", "only ReLU, GELU"),
        (lambda b: gelu(b, "x", root=2), "activation", "only ReLU, GELU"),
        (lambda b: b.op("Mul", silu(b, "x"), b.op("Neg", "x")), "activation", "half of one value"),
    ],
)
def test_the_reason_is_the_same_before_and_after_quantizing(before, kind, reason):
    source = model_of(before, z=[K])
    ((found, key, why),) = reasons(source, quantize_head=True)
    assert (found, key, reason in why) == (kind, "fc", True)
    result = mixq_onnx.quantize(source, scheme="w8a16", quantize_head=True)
    assert result.fusions.norms == result.fusions.activations == 0
    assert reasons(result.model) == [(kind, key, why)]


def test_what_fuses_has_no_reason():
    assert reasons(model_of(lambda b: layer_norm(b, "x")), quantize_head=True) == []
    assert reasons(model_of(lambda b: gelu(b, "x")), quantize_head=True) == []


def test_dynamic_outliers_keep_a_norm_outside():
    source = model_of(lambda b: layer_norm(b, "x"))
    result = mixq_onnx.quantize(source, calib=[feed_for(source)], dynamic_outliers=True, quantize_head=True)
    assert reasons(result.model) == [("norm", "fc", "the layer finds outliers at run time, which no fused op does")]


def test_an_add_that_broadcasts_is_declined():
    b = Builder(np.float32)
    y = b.op("Add", b.op("MatMul", "x", b.weight(K, Y[-1]), name="fc"), "z")
    found = reasons(b.model({"x": X, "z": Y[1:]}, {y: Y}), quantize_head=True)
    assert found == [("Add", "fc", "the graph doesn't prove that its operands have one shape")]


def test_the_command_names_a_norm_before_a_layer_that_stays_float(tmp_path, capsys):
    onnx.save(model_of(lambda b: layer_norm(b, "x", name="last")), tmp_path / "m.onnx")
    done = run_mixq(capsys, "inspect", tmp_path / "m.onnx", "--exclude", "fc")
    assert "Not fused: 1 norm (it feeds no quantized layer directly): last" in done.out
