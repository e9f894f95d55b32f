"""How a weight may be stored, reached and shared."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support.graphs import BF16, Builder, K, N, chain, check, info, op_types, reasons, run, samples

import mixq_onnx
from mixq_onnx import MixQError

X, Y = {"x": ["rows", K]}, {"y": ["rows", N]}

WAYS = {
    "transpose": lambda b: b.op("Transpose", b.weight(N, K)),
    "cast": lambda b: b.op("Cast", b.weight(K, N, dtype=np.float16), to=TensorProto.FLOAT),
    "cast from bf16": lambda b: b.op("Cast", b.weight(K, N, dtype=BF16), to=TensorProto.FLOAT),
    "cast like the input": lambda b: b.op("CastLike", b.weight(K, N, dtype=np.float16), "x"),
    "identity": lambda b: b.op("Identity", b.op("Identity", b.weight(K, N))),
    "reshape": lambda b: b.op("Reshape", b.weight(K, 4, N // 4), b.ints([0, -1])),
    "computed shape": lambda b: b.op("Reshape", b.weight(K * N), b.op("Concat", b.ints([K]), b.ints([-1]), axis=0)),
    "constant node": lambda b: b.op("Constant", value=numpy_helper.from_array(b.values(K, N))),
    "list of floats": lambda b: b.op("Constant", value=helper.make_tensor("", 1, [K, N], b.values(K, N).ravel())),
    "split": lambda b: b.op("Split", b.weight(K, 2 * N), out=["first", "second"], axis=1)[1],
    "scaled": lambda b: b.op("Mul", b.weight(K, N), b.weight(N)),
    "all at once": lambda b: b.op(
        "Transpose",
        b.op(
            "Reshape",
            b.op("Cast", b.op("Transpose", b.weight(K, 5, N // 5, dtype=np.float16), perm=[1, 2, 0]), to=1),
            b.op("Constant", value_ints=[N, K]),
        ),
    ),
}


def float_matrices(model):
    return [t.name for t in model.graph.initializer if t.data_type != TensorProto.INT8 and np.prod(t.dims) >= K * N]


@pytest.mark.parametrize("way", WAYS)
def test_weight_is_found_and_its_float_form_is_gone(way):
    b = Builder()
    b.op("MatMul", "x", WAYS[way](b), out="y")
    model = check(b.model(X, Y), samples(9, K), samples(5, K, seed=2)).model
    assert len(op_types(model)) == 1
    assert not float_matrices(model)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16], ids=str)
def test_the_model_keeps_its_float_type(dtype):
    source = chain(dtype=dtype)
    result = check(source, samples(9, 64, dtype=dtype), layers=3, outliers=16)
    assert result.model.graph.input == source.graph.input
    assert result.model.graph.output == source.graph.output
    assert result.outputs["y2"].cosine > 0.999


def test_a_shared_weight_is_stored_once_though_its_users_have_different_outliers():
    b = Builder()
    weight = b.weight(K, N)
    gains = [np.where(np.arange(K) == column, 300, 1).astype(np.float32) for column in (3, 7)]
    b.op("MatMul", b.op("Mul", "x", b.constant(gains[0])), weight, out="y")
    b.op("Gemm", b.op("Mul", "x", b.constant(gains[1])), b.op("Transpose", weight), b.weight(N), transB=1, out="z")
    result = check(b.model(X, Y | {"z": ["rows", N]}), samples(9, K), layers=2, outliers=2, tolerance=0.002)
    assert sum(tensor.data_type == TensorProto.INT8 for tensor in result.model.graph.initializer) == 1
    assert [layer.shared for layer in result.layers] == [False, True]


def test_a_square_weight_and_its_transpose_are_different_weights():
    b = Builder()
    weight = b.weight(K, K)
    b.op("MatMul", b.op("MatMul", "x", weight), b.op("Transpose", weight), out="y")
    check(b.model(X, {"y": ["rows", K]}), samples(9, K), layers=2)


def test_a_weight_stays_for_a_layer_that_is_excluded_and_for_other_readers():
    b = Builder()
    weight = b.weight(K, N)
    b.op("MatMul", "x", weight, out="y", name="a")
    b.op("MatMul", "x", weight, out="z", name="b")
    b.op("Identity", weight, out="w")
    source, feeds = b.model(X, Y | {"z": ["rows", N], "w": [K, N]}), samples(9, K)
    result = check(source, feeds, exclude="^b$")
    for expected, actual in zip(run(source, feeds)[0][1:], run(result.model, feeds)[0][1:], strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


def language_model(tied):
    b = Builder()
    table = b.weight(100, K, name="embedding")
    hidden = b.op("Relu", b.linear(b.op("Gather", table, "ids"), K, K, name="body"))
    b.op("MatMul", hidden, b.op("Transpose", table) if tied else b.weight(K, 100), out="y", name="last")
    model = b.model({"ids": info("ids", ["rows"], np.int64)}, {"y": ["rows", 100]})
    return model, [{"ids": np.arange(start, 100, 7)} for start in range(3)]


@pytest.mark.parametrize("tied", [True, False])
def test_a_float_head_is_quantized_if_asked(tied):
    model, feeds = language_model(tied)
    assert "--quantize-head" in reasons(check(model, feeds, float_embeddings=True))["last"]
    result = check(model, feeds, layers=2, quantize_head=True, float_embeddings=True)
    assert float_matrices(result.model) == ["embedding"]


@pytest.mark.parametrize(
    ("ending", "output", "is_head"),
    [("Softmax", "y", True), ("Identity", "logits", True), ("Identity", "y", False), ("Relu", "hidden", False)],
)
def test_a_last_layer_is_the_head_only_if_it_gives_scores(ending, output, is_head):
    b = Builder()
    b.op(ending, b.linear(b.op("Relu", b.linear("x", K, K)), name="last"), out=output)
    model = b.model(X, {output: ["rows", N]})
    result = check(model, samples(9, K), layers=1 if is_head else 2, float_embeddings=True)
    assert ("last" in reasons(result)) == is_head


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda b: b.op("MatMul", "x", b.op("Transpose", "x")), "neither input"),
        (lambda b: b.op("MatMul", "x", b.weight(K)), "not one matrix"),
        (lambda b: b.op("MatMul", "x", b.weight(2, K, N)), "not one matrix"),
        (lambda b: b.op("MatMul", "x", b.weight(1, K, N)), "rank"),
        (lambda b: b.op("MatMul", "x", b.weight(K, 0)), "empty"),
        (lambda b: b.op("MatMul", b.op("Cast", "x", to=11), b.weight(K, N, dtype=np.float64)), "float64"),
        (lambda b: b.op("Einsum", "x", b.weight(K, N), equation="mk,kn->mn"), "not a standard"),
    ],
)
def test_what_is_not_replaced_has_a_reason(build, reason):
    b = Builder()
    b.linear("x", out="y")
    b.op("Cast", b.op("Reshape", build(b), b.ints([-1])), to=TensorProto.FLOAT, out="z")
    (given,) = reasons(check(b.model(X, Y | {"z": ["size"]}), samples(9, K))).values()
    assert reason in given


def test_our_own_output_is_not_quantized_again():
    first = check(chain(), samples(9, 64), layers=3)
    with pytest.raises(MixQError, match="is already quantized"):
        mixq_onnx.quantize(first.model, calib=samples(9, 64))


def test_a_second_run_adds_only_the_layers_that_were_left():
    source, feeds = chain(), samples(9, 64)
    first = check(source, feeds, include="fc1")
    second = check(first.model, feeds, layers=2, reference=source)
    assert reasons(second) == {"fc1": "already quantized"}
    assert len(second.model.functions) == len(first.model.functions)


def int8(b, *shape):
    return b.constant(b.random.integers(-100, 100, shape, dtype=np.int8))


def dynamic_int8(b):
    x, _, zero = b.op("DynamicQuantizeLinear", "x", out=["xq", "xs", "xz"])
    return b.op("Cast", b.op("MatMulInteger", x, int8(b, K, N), zero), to=1)


def int4_blocks(b):
    weight = b.constant(b.random.integers(0, 255, (N, K // 16, 8), dtype=np.uint8))
    scales = b.weight(N * K // 16)
    return b.op("MatMulNBits", "x", weight, scales, K=K, N=N, bits=4, block_size=16, domain="com.microsoft")


@pytest.mark.parametrize(
    "build",
    [
        lambda b: b.op("MatMul", "x", b.op("DequantizeLinear", int8(b, K, N), b.constant(np.float32(0.01)))),
        lambda b: b.op(
            "MatMul", "x", b.op("Transpose", b.op("DequantizeLinear", int8(b, N, K), b.constant(np.float32(0.01))))
        ),
        lambda b: b.op("MatMul", "x", b.op("Mul", b.op("Cast", int8(b, K, N), to=1), b.weight(N))),
        dynamic_int8,
        int4_blocks,
    ],
)
def test_other_quantizers_layers_are_left_alone(build):
    b = Builder()
    b.op("Identity", build(b), out="z")
    b.linear("x", out="y")
    model = b.model(X, Y | {"z": ["rows", N]})
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    assert list(reasons(check(model, samples(9, K))).values()) == ["already quantized"]
