"""--dtype bf16."""

from importlib.util import find_spec

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from support.graphs import Builder, error, info, run, samples
from support.overflowing import WIDTH, casts_to, padded_attention, pooled, t5_like, texts

import mixq_onnx
from mixq_onnx.execution.cpu import open_session
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.types import value_types
from mixq_onnx.graph.walk import attributes
from mixq_onnx.quantization.converted_source import DTYPES

SHAPE = ["rows", WIDTH]
PADDED = ["x:1x1x64:1x8x64:2x64x64", "attention_mask:1x1:1x8:2x64"]


def in_bf16(source, feeds, tolerance=0.05, **options):
    result = mixq_onnx.quantize(source, dtype="bf16", scheme="w8a16", **options)
    onnx.checker.check_model(result.model, full_check=True)
    assert casts_to(result.model, TensorProto.BFLOAT16)
    session = open_session(result.model)
    assert error(run(source, feeds), [session.run(None, feed) for feed in feeds]) < tolerance
    return result


def types_made_by(model):
    types = value_types(load_model(model))
    return {node.op_type: types[node.output[0]].tensor_type.elem_type for node in model.graph.node}


def test_a_stream_past_the_limit_of_fp16_needs_no_data_and_no_fp32_layer():
    source = t5_like()
    result = in_bf16(source, samples(9, WIDTH))
    layers = [node for node in result.model.graph.node if node.op_type.startswith("MixQ")]
    assert {attributes(node)["dtype"] for node in layers} == {TensorProto.BFLOAT16}
    assert (result.model.graph.input, result.model.graph.output) == (source.graph.input, source.graph.output)
    assert not result.notes


def test_it_compares_on_a_cpu():
    source, feeds = padded_attention(gain=0.3), texts(5, 8)
    assert mixq_onnx.compare(source, in_bf16(source, feeds, calib=texts(6, 8, seed=1)).model, feeds).passed


def test_an_op_without_a_cuda_kernel_stays_fp32_though_onnx_allows_it_bf16():
    b = Builder()
    clipped = b.op("Clip", b.linear("x", WIDTH, WIDTH), b.number(0.5), b.number(6))
    b.op("Identity", b.op("Sigmoid", b.op("Reciprocal", clipped)), out="y")
    types = types_made_by(in_bf16(b.model({"x": SHAPE}, {"y": SHAPE}), samples(9, WIDTH)).model)
    assert types["Clip"] == types["Reciprocal"] == TensorProto.FLOAT
    assert types["Sigmoid"] == TensorProto.BFLOAT16


def test_an_old_opset_is_raised_and_an_op_that_it_gives_no_bf16_stays_fp32():
    b = Builder()
    zeros = b.op("ConstantOfShape", b.op("Shape", "x"))
    b.op("Tanh", b.op("Where", "on", b.linear("x", WIDTH, WIDTH), zeros), out="y")
    source = b.model({"x": SHAPE, "on": info("on", [WIDTH], bool)}, {"y": SHAPE}, opset=11)
    types = types_made_by(in_bf16(source, samples(9, WIDTH, on=np.arange(WIDTH) > 9)).model)
    assert (types["Where"], types["ConstantOfShape"]) == (TensorProto.BFLOAT16, TensorProto.FLOAT)


def test_a_stored_range_of_positions_stays_exact_past_256():
    b = Builder()
    b.op("Sub", b.op("Gather", b.constant(np.arange(512, dtype=np.float32)), "at"), b.number(300), out="distance")
    b.linear("x", WIDTH, WIDTH, out="y")
    source = b.model({"x": SHAPE, "at": info("at", [1], np.int64)}, {"distance": [1], "y": SHAPE})
    (feed,) = samples(9, WIDTH, count=1, at=[301])
    assert open_session(in_bf16(source, [feed]).model).run(None, feed)[0].tolist() == [1]


@pytest.mark.skipif(not find_spec("tensorrt_rtx"), reason="needs TensorRT-RTX's builder")
@pytest.mark.parametrize(
    ("source", "dtype", "calib", "shapes", "layers"),
    [
        (padded_attention, "bf16", texts(6, 8), PADDED, 2),
        (pooled, "bf16", texts(6, 8), PADDED, 2),
        (t5_like, "fp16", samples(9, WIDTH), ["x:1x64:9x64:99x64"], 7),
    ],
)
def test_bf16_and_a_mix_of_types_build_into_an_engine(source, dtype, calib, shapes, layers):
    model = mixq_onnx.quantize(source(), calib=calib, dtype=dtype).model
    assert casts_to(model, DTYPES[dtype])
    assert mixq_onnx.build(model, shapes=shapes, architectures=[89], tune=False).plugin_layers == layers


def test_an_rms_norm_that_reads_fp32_has_an_fp32_scale():
    """ONNX Runtime makes one node of such a norm, and has no CUDA kernel for it with a bf16 scale."""
    graph = mixq_onnx.quantize(t5_like(), scheme="w8a16", dtype="bf16").model.graph
    (division,) = (node for node in graph.node if node.op_type == "Div")
    assert division.input[0] == "x"
    assert [node.op_type for node in graph.node if division.output[0] in node.input] == ["Mul"]
