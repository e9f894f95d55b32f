"""A constant factor between a layer and an Add, such as LayerScale, goes into the layer's scale and bias."""

import numpy as np
import pytest
from support.fusing import X, Y, feed_for, fused_ops, layer_norm
from support.graphs import BF16, Builder, K, N, error, run

import mixq_onnx
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.graph.quantized import quantized_nodes
from mixq_onnx.ops import SCHEMES
from mixq_onnx.passes.fusion.unfuse import unfuse
from mixq_onnx.passes.linear.factors import RECORD

AWKWARD = np.resize([1.5, -0.7, 0, 1e-6, -1e-6, 1e-30, 30], K)


def biased(b):
    return b.op("Add", b.linear("x", K, K), b.weight(K))


def layer_scale(dtype=np.float32):
    b = Builder(dtype)
    b.op("Add", "x", b.op("Mul", biased(b), b.number(AWKWARD)), out="y")
    return b.model({"x": X}, {"y": X})


SPELLINGS = {
    "scalar": lambda b, y: b.op("Mul", y, b.number(0.22)),
    "on the left": lambda b, y: b.op("Mul", b.weight(K), y),
    "leading axes": lambda b, y: b.op("Mul", y, b.weight(1, 1, K)),
    "divisor": lambda b, y: b.op("Div", y, b.number(np.resize([-3, 0.5], K))),
    "two steps": lambda b, y: b.op("Div", b.op("Mul", y, b.weight(K)), b.number(3)),
}
NEAR_MISSES = {
    "for each token": lambda b, y: b.op("Mul", y, b.weight(5, 1)),
    "dividend": lambda b, y: b.op("Div", b.number(1e-3), y),
    "computed": lambda b, y: b.op("Mul", y, "x"),
    "read twice": lambda b, y: b.op("Add", b.op("Mul", y, b.number(2)), y),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings(spelling):
    b = Builder()
    b.op("Add", SPELLINGS[spelling](b, biased(b)), "x", out="y")
    assert fused_ops(b.model({"x": X}, {"y": X})) == ["Q_Residual"]


@pytest.mark.parametrize("spelling", NEAR_MISSES)
def test_near_misses_stay(spelling):
    b = Builder()
    b.op("Add", NEAR_MISSES[spelling](b, biased(b)), "x", out="y")
    assert {"Mul", "Div"} & set(fused_ops(b.model({"x": [2, 5, K]}, {"y": [2, 5, K]})))


def test_a_factor_that_adds_an_axis_stays():
    b = Builder()
    b.op("Add", b.op("Mul", biased(b), b.weight(1, 1, K)), "x", out="y")
    assert fused_ops(b.model({"x": [5, K]}, {"y": [1, 5, K]})) == ["Q", "Mul", "Add"]


def test_a_norm_still_takes_the_add():
    b = Builder()
    b.linear(layer_norm(b, b.op("Add", "x", b.op("Mul", biased(b), b.weight(K)))), out="y")
    assert fused_ops(b.model({"x": X}, {"y": Y})) == ["Q", "Q_AddLayerNorm"]


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16], ids=str)
def test_negative_zero_and_tiny_factors(dtype):
    assert fused_ops(layer_scale(dtype)) == ["Q_Residual"]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_every_scheme_keeps_its_answers_and_can_be_taken_apart(scheme):
    source = layer_scale()
    feeds = [feed_for(source)]
    feeds[0]["x"][..., 3] *= 100
    plain, fused = (mixq_onnx.quantize(source, calib=feeds, scheme=scheme, fuse=fuse).model for fuse in (False, True))
    assert len(fused.graph.node) == 1
    assert error(run(plain, feeds), run(fused, feeds)) < 1e-5
    (wanted,), (got,) = (quantized_nodes(unfuse(prepare(load_model(model)))) for model in (plain, fused))
    for role in ("scale", "bias"):
        np.testing.assert_allclose(got.read().arrays[role], wanted.read().arrays[role], rtol=1e-6)


def test_layers_that_share_a_weight_keep_their_own_factors():
    b, x = Builder(), "x"
    weight = b.weight(K, K)
    for output in ("a", "b"):
        x = b.op("Add", x, b.op("Mul", b.op("MatMul", x, weight), b.weight(K)), out=output)
    b.op("MatMul", x, weight, out="y")
    source = b.model({"x": X}, {"y": X})
    assert fused_ops(source) == ["Q_Residual", "Q_Residual", "Q"]
    assert len({node.input[1] for node in mixq_onnx.quantize(source, scheme="w8a16").model.graph.node}) == 1


def test_a_tied_table_does_not_get_the_factor():
    b = Builder()
    table, wide = b.weight(N, 256), ["batch", "tokens", 256]
    rows = b.op("Gather", table, b.op("ArgMax", "r", axis=-1, keepdims=0), out="rows")
    logits = b.op("MatMul", b.op("Add", rows, "x"), b.op("Transpose", table))
    b.op("Add", b.op("Mul", logits, b.number(-4)), "r", out="y")
    source = b.model({"x": wide, "r": Y}, {"y": Y, "rows": wide})
    feeds = [feed_for(source)]
    result = mixq_onnx.quantize(source, scheme="w8a16", quantize_head=True)
    assert error(run(source, feeds), run(result.model, feeds)) < 0.02
    assert table not in {tensor.name for tensor in result.model.graph.initializer}


@pytest.mark.parametrize("record", ["not base64", "AAAAAA==", "AACAPwAAgD8="])
def test_a_damaged_record_is_refused(record):
    model = mixq_onnx.quantize(layer_scale(), scheme="w8a16").model
    next(entry for entry in model.graph.node[0].metadata_props if entry.key == RECORD).value = record
    with pytest.raises(mixq_onnx.MixQError, match="is damaged: the factor"):
        unfuse(prepare(load_model(model)))
