"""On loading, the nodes that choose a token's experts become one."""

import numpy as np
import pytest
from support.graphs import error, op_types, run, samples
from support.mixtures import HIDDEN, gathered_model, moe_model

import mixq_onnx
from mixq_onnx.execution.cuda import for_kernels
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.passes.order import take_routing


def normalized(b, shares, axis=-1):
    return b.op("Div", shares, b.op("ReduceSum", shares, b.ints([axis])))


@pytest.mark.parametrize(
    ("source", "op_type"),
    [
        (moe_model, "MixQRouteSoftmaxNormalized"),
        (lambda: moe_model(normalize_routing_weights=0), "MixQRouteSoftmax"),
        (gathered_model, "MixQRouteSigmoid"),
        (lambda: gathered_model(weighting=normalized), "MixQRouteSigmoidNormalized"),
    ],
)
def test_each_router_becomes_one_node_that_chooses_the_same(source, op_type):
    quantized = mixq_onnx.quantize(source(), scheme="w8a16").model
    ready = for_kernels(load_model(quantized), [90])[0].to_proto()
    assert op_type in op_types(ready)
    assert "TopK" not in op_types(ready)
    feeds = samples(*[1] * (len(quantized.graph.input[0].type.tensor_type.shape.dim) - 2), 9, HIDDEN)
    assert error(run(quantized, feeds), run(ready, feeds)) < 1e-5


@pytest.mark.parametrize("weighting", [lambda b, x: normalized(b, x, 0), lambda b, x: b.op("Mul", x, x)])
def test_any_other_router_stays(weighting):
    quantized = mixq_onnx.quantize(gathered_model(weighting=weighting), scheme="w8a16").model
    model, (match,), _ = take_routing(prepare(load_model(quantized)))
    assert "it is not the TopK" in match.reason
    assert "TopK" in op_types(model.proto)


def test_a_model_in_fp16_needs_no_cast():
    quantized = mixq_onnx.quantize(moe_model(dtype=np.float16, normalize_routing_weights=0), scheme="w8a16").model
    assert "Cast" not in op_types(take_routing(prepare(load_model(quantized))).model.proto)
