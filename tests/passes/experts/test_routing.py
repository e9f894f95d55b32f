"""On loading, the nodes that choose a token's experts become one."""

import numpy as np
import pytest
from support.graphs import Builder, error, op_types, run, samples
from support.mixtures import HIDDEN, corrected, gathered_model, moe_model, moe_op, with_runtime_ops

import mixq_onnx
from mixq_onnx.execution.cuda import for_kernels
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.passes.order import take_routing


def normalized(b, shares, axis=-1):
    return b.op("Div", shares, b.op("ReduceSum", shares, b.ints([axis])))


def scaled(b, x, factor=2.5):
    return b.op("Mul", x, b.constant(np.array(factor, b.dtype)))


def padded(b, shares):
    return b.op("Div", shares, b.op("Add", b.op("ReduceSum", shares, b.ints([1])), b.constant(np.float32(0.1))))


@pytest.mark.parametrize(
    ("source", "op_type"),
    [
        (moe_model, "MixQRouteSoftmaxNormalized"),
        (lambda: moe_model(normalize_routing_weights=0), "MixQRouteSoftmax"),
        (gathered_model, "MixQRouteSigmoid"),
        (lambda: gathered_model(weighting=normalized), "MixQRouteSigmoidNormalized"),
        (
            lambda: gathered_model(weighting=lambda b, x: scaled(b, normalized(b, x))),
            "MixQRouteSigmoidNormalizedScaled",
        ),
        (lambda: gathered_model(choose=corrected(grouped=False)), "MixQRouteSigmoidCorrected"),
        (lambda: gathered_model(choose=corrected(), weighting=padded), "MixQRouteSigmoidCorrectedNormalized"),
    ],
)
def test_each_router_becomes_one_node_that_chooses_the_same(source, op_type):
    quantized = mixq_onnx.quantize(source(), scheme="w8a16").model
    ready = for_kernels(load_model(quantized), [90])[0].to_proto()
    assert op_type in op_types(ready)
    assert "TopK" not in op_types(ready)
    feeds = samples(*[1] * (len(quantized.graph.input[0].type.tensor_type.shape.dim) - 2), 9, HIDDEN)
    assert error(run(quantized, feeds), run(ready, feeds)) < 1e-5


@pytest.mark.parametrize(
    "router",
    [
        {"weighting": lambda b, x: normalized(b, x, 0)},
        {"weighting": lambda b, x: b.op("Mul", x, x)},
        {"choose": corrected(barred=0.5)},
        {"choose": corrected(summed=1)},
        {"choose": corrected(scores_again=lambda b, x: b.op("Sqrt", x))},
    ],
)
def test_any_other_router_stays(router):
    quantized = mixq_onnx.quantize(gathered_model(**router), scheme="w8a16").model
    model, (match,), _ = take_routing(prepare(load_model(quantized)))
    assert "it is not the TopK" in match.reason
    assert "TopK" in op_types(model.proto)


@pytest.mark.parametrize(
    ("factor", "is_read_twice", "folds"),
    [(0.22, False, True), (0.22, True, False), (1e-4, False, False), (np.linspace(1, 2, HIDDEN), False, False)],
)
def test_a_factor_after_the_mixture_goes_into_its_shares(factor, is_read_twice, folds):
    b, shape = Builder(), ["batch", "tokens", HIDDEN]
    result = moe_op(b, "x")
    y = b.op("Add", result if is_read_twice else "x", scaled(b, result, factor))
    quantized = mixq_onnx.quantize(with_runtime_ops(b.model({"x": shape}, {y: shape})), scheme="w8a16").model
    ready = for_kernels(load_model(quantized), [90])[0].to_proto()
    assert ("Mul" not in op_types(ready)) == ("MixQRouteSoftmaxNormalizedScaled" in op_types(ready)) == folds
    feeds = samples(1, 9, HIDDEN)
    assert error(run(quantized, feeds), run(ready, feeds)) < 1e-5


def test_a_model_in_fp16_needs_no_cast():
    quantized = mixq_onnx.quantize(moe_model(dtype=np.float16, normalize_routing_weights=0), scheme="w8a16").model
    assert "Cast" not in op_types(take_routing(prepare(load_model(quantized))).model.proto)
