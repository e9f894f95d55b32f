import numpy as np
import pytest
from onnx import TensorProto, helper
from support.fusing import X, Y, feed_for, fused_ops, layer_norm, number
from support.graphs import BF16, Builder, K, N, info

import mixq_onnx


def mean(b, x, axis=-1):
    return b.op("ReduceMean", x, axes=[axis])


def variance(b, x, axis=-1, power=2):
    return b.op("Add", mean(b, b.op("Pow", x, number(b, power)), axis), number(b, 0.25))


def divided(b, x, **options):
    return b.op("Div", x, b.op("Sqrt", variance(b, x, **options)))


def centred(b, x, axis=-1):
    return b.op("Sub", x, mean(b, x, axis))


def in_fp32(b, x):
    """As Llama writes it."""
    wide = b.op("Cast", x, to=TensorProto.FLOAT)
    square = b.op("Add", mean(b, b.op("Mul", wide, wide)), b.constant(np.float32(0.25)))
    normal = b.op("Mul", b.op("Div", b.constant(np.float32(1)), b.op("Sqrt", square)), wide)
    return b.op("Mul", b.weight(K), b.op("CastLike", normal, x))


SPELLINGS = {
    "one op": ("LayerNorm", lambda b, x: layer_norm(b, x, epsilon=0.25)),
    "no beta, positive axis": ("LayerNorm", lambda b, x: b.op("LayerNormalization", x, b.weight(K), axis=2)),
    "scaled again": ("LayerNorm", lambda b, x: b.op("Mul", b.op("Add", b.weight(K), layer_norm(b, x)), number(b, 3))),
    "BERT": ("LayerNorm", lambda b, x: b.op("Add", b.op("Mul", divided(b, centred(b, x)), b.weight(K)), b.weight(K))),
    "no gamma": ("RmsNorm", divided),
    "reciprocal": ("RmsNorm", lambda b, x: b.op("Mul", x, b.op("Reciprocal", b.op("Sqrt", variance(b, x))))),
    "power": ("RmsNorm", lambda b, x: b.op("Mul", b.op("Pow", variance(b, x), number(b, -0.5)), x)),
    "Gemma": ("RmsNorm", lambda b, x: b.op("Mul", divided(b, x), b.op("Add", number(b, 1), b.weight(K)))),
    "Llama": ("RmsNorm", in_fp32),
}
NEAR_MISSES = {
    "two axes": lambda b, x: b.op("LayerNormalization", x, b.weight(5, K), axis=1),
    "two axes, one gamma": lambda b, x: b.op("LayerNormalization", x, b.weight(K), axis=-2),
    "over tokens": lambda b, x: divided(b, x, axis=1),
    "fourth power": lambda b, x: divided(b, x, power=4),
    "uncentred variance": lambda b, x: b.op("Div", centred(b, x), b.op("Sqrt", variance(b, x))),
    "another's variance": lambda b, x: b.op("Div", x, b.op("Sqrt", variance(b, b.op("Relu", x)))),
    "twice the reciprocal": lambda b, x: b.op("Mul", x, b.op("Div", number(b, 2), b.op("Sqrt", variance(b, x)))),
    "gamma for each token": lambda b, x: b.op("Mul", divided(b, x), b.weight(5, 1)),
    "computed gamma": lambda b, x: b.op("Mul", divided(b, x), b.op("Tanh", x)),
    "RMSNorm with a beta": lambda b, x: b.op("Add", divided(b, x), b.weight(K)),
    "rounded to fp16": lambda b, x: b.op("CastLike", b.op("Cast", divided(b, x), to=TensorProto.FLOAT16), x),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_fuses(name, dtype):
    b, (kind, norm) = Builder(dtype), SPELLINGS[name]
    b.linear(norm(b, "x"), out="y")
    assert fused_ops(b.model({"x": X}, {"y": Y})) == [f"Q_{kind}"]


def test_bf16():
    b = Builder(BF16)
    b.linear(in_fp32(b, b.op("Add", "x", "r")), out="y")
    assert fused_ops(b.model({"x": X, "r": X}, {"y": Y})) == ["Q_AddRmsNorm"]


def test_the_standard_rms_norm_op():
    b = Builder()
    b.linear(b.op("RMSNormalization", "x", b.weight(K), epsilon=0.25), out="y")
    assert fused_ops(b.model({"x": X}, {"y": Y}, opset=23, ir_version=11)) == ["Q_RmsNorm"]


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_stay(name):
    b = Builder()
    b.linear(NEAR_MISSES[name](b, "x"), out="y")
    assert fused_ops(b.model({"x": [2, 5, K]}, {"y": [2, 5, N]}))[-1] == "Q"


def test_a_mean_over_tokens_stays_outside():
    b = Builder()
    b.linear(divided(b, centred(b, "x", axis=1)), out="y")
    assert fused_ops(b.model({"x": X}, {"y": Y})) == ["ReduceMean", "Sub", "Q_RmsNorm"]


def test_a_gamma_that_adds_an_axis_stays():
    b = Builder()
    b.linear(b.op("Mul", divided(b, "x"), b.weight(1, 1, K)), out="y")
    assert fused_ops(b.model({"x": ["tokens", K]}, {"y": [1, "tokens", N]}))[-1] == "Q"


@pytest.mark.parametrize(
    ("needed", "expected"),
    [
        ((), ["Q_AddLayerNorm"]),
        (("sum",), ["Q_AddLayerNormEmitsSum"]),
        (("normed",), ["Q_AddLayerNormEmitsTransformed"]),
        (("sum", "normed"), ["Add", "Q_LayerNormEmitsTransformed"]),
    ],
    ids=str,
)
def test_values_that_are_needed_elsewhere_become_outputs(needed, expected):
    b = Builder()
    b.linear(layer_norm(b, b.op("Add", "x", "r", out="sum"), out="normed"), out="y")
    assert fused_ops(b.model({"x": X, "r": X}, {"y": Y} | dict.fromkeys(needed, X))) == expected


def test_a_norm_whose_inner_value_is_needed_stays():
    b = Builder()
    b.linear(b.op("Div", "x", b.op("Sqrt", variance(b, "x"), out="root")), out="y")
    b.linear(layer_norm(b, "x", out=["normed", "mean"])[0], out="z")
    narrow = ["batch", "tokens", 1]
    ops = fused_ops(b.model({"x": X}, {"y": Y, "z": Y, "root": narrow, "mean": narrow}))
    assert [op for op in ops if op.startswith("Q")] == ["Q", "Q"]


def test_reading_only_the_shape_needs_no_output():
    b = Builder()
    total = b.op("Add", "x", "r")
    b.linear(normed := layer_norm(b, total), out="y")
    b.op("Concat", b.op("Shape", total), b.op("Shape", normed), axis=0, out="shapes")
    ops = fused_ops(b.model({"x": X, "r": X}, {"y": Y, "shapes": info("shapes", [6], np.int64)}))
    assert sorted(ops) == ["Concat", "Q_AddLayerNorm", "Shape", "Shape"]


def test_two_norms_of_one_sum():
    b = Builder()
    total = b.op("Add", "x", "r")
    b.linear(layer_norm(b, total), out="y")
    b.linear(layer_norm(b, total), out="z")
    assert fused_ops(b.model({"x": X, "r": X}, {"y": Y, "z": Y})) == ["Q_AddLayerNormEmitsSum", "Q_LayerNorm"]


def test_an_fp32_stream_in_an_fp16_model_is_not_rounded():
    b = Builder()
    b.op("MatMul", b.op("Cast", divided(b, "x"), to=TensorProto.FLOAT16), b.weight(K, N, dtype=np.float16), out="y")
    source = b.model({"x": X}, {"y": info("y", Y, np.float16)})
    assert fused_ops(source, feed_for(source, x=np.full((1, 2, K), 1e6)))[-1] == "Q"


def test_a_model_converted_to_fp16_fuses_squares_that_fp16_cannot_hold():
    b = Builder()
    b.linear(divided(b, b.linear("x", K, K)), out="y")
    source = b.model({"x": X}, {"y": Y})
    large = {"x": feed_for(source)["x"] * 2000}
    assert "Q_RmsNorm" in fused_ops(source, large, dtype="fp16")


@pytest.mark.parametrize(("listed", "left"), [({}, ["x", "gamma"]), ({"w": [K, N]}, ["x"])], ids=["alone", "like all"])
def test_a_gamma_listed_as_an_input_is_folded_only_if_every_weight_is_listed(listed, left):
    b = Builder()
    b.op("MatMul", b.op("LayerNormalization", "x", b.weight(K, name="gamma")), b.weight(K, N, name="w"), out="y")
    model = mixq_onnx.quantize(b.model({"x": X, "gamma": [K], **listed}, {"y": Y}), scheme="w8a16").model
    assert [value.name for value in model.graph.input] == left


def gemma_norm(b, x):
    """It works in fp32, and its scale is 1 + weight."""
    wide = b.op("Cast", x, to=TensorProto.FLOAT)
    mean = b.op("ReduceMean", b.op("Mul", wide, wide), axes=[-1])
    normed = b.op("Div", wide, b.op("Sqrt", b.op("Add", mean, b.constant(np.float32(b.random.uniform(0.1, 1))))))
    scale = b.op("Add", b.constant(np.float32(1)), b.op("Cast", b.weight(K), to=TensorProto.FLOAT))
    return b.op("Cast", b.op("Mul", normed, scale), to=helper.np_dtype_to_tensor_dtype(b.dtype))


def after_a_sublayer(dtype=np.float32, *, before=gemma_norm, after=gemma_norm, outputs=("sum",)):
    b = Builder(dtype)
    total = b.op("Add", "x", normed := after(b, "z"), out="sum")
    b.linear(before(b, total), out="y")
    others = {name: X for name in outputs if name != "normed"} | ({normed: X} if "normed" in outputs else {})
    return b.model({"x": X, "z": X}, {"y": Y, **others})


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("outputs", [(), ("sum",)])
def test_a_norm_after_a_sublayer_goes_with_the_one_before_the_next(outputs, dtype):
    assert fused_ops(after_a_sublayer(dtype, outputs=outputs)) == ["Q_NormedAddRmsNormEmitsSum"]


def test_a_norm_after_a_sublayer_needs_none_before_the_next():
    assert fused_ops(after_a_sublayer(before=lambda b, x: x)) == ["Q_NormedAddEmitsSum"]


@pytest.mark.parametrize("options", [{"after": layer_norm}, {"outputs": ("sum", "normed")}], ids=["centred", "needed"])
def test_a_norm_after_a_sublayer_stays_if_it_is_centred_or_needed(options):
    assert fused_ops(after_a_sublayer(**options))[-1] == "Q_AddRmsNormEmitsSum"
