from dataclasses import asdict

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper
from support.attention_cases import SOME_OPS, attention_case

from mixq_onnx.ops import DOMAIN, Attention
from mixq_onnx.ops.heads import apply_rope

NAMES = [op.name for op in Attention.variants() if op.version == "1"]
OPTIONS = {"heads": 4, "kv_heads": 2, "head_size": 5, "scale": 0.4, "causal": 0}


def inputs_of(op, dtype, queries=70, keys=130):
    rng = np.random.default_rng(0)
    if op.layout == "varlen":
        offsets = np.array([0, 0, 9, 10, 10, 80], np.int32)
        return {"qkv": rng.normal(size=(80, 40)).astype(dtype), "offsets": offsets}
    keys = keys if op.layout == "separate" else queries
    bias = rng.normal(size=(3, 1, queries, keys))
    bias[0, :, 0], bias[1, :, 0], bias[2, :, :, ::3] = -np.inf, np.finfo(dtype).min, -np.inf
    shapes = {"q": (3, 4, queries, 5), "k": (3, 2, keys, 5), "v": (3, 2, keys, 5), "qkv": (3, queries, 40)}
    values = {name: (rng.normal(size=shape) + 1).astype(dtype) for name, shape in shapes.items()}
    values |= {"bias": bias.astype(dtype), "lengths": np.array([0, queries // 2, queries], np.int32)}
    return {name: values[name] for name in op.inputs}


def run_function(op, inputs, options, opset=13):
    dtype = inputs[op.inputs[0]].dtype

    def declared(name, dtype, rank):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), [None] * rank)

    graph = helper.make_graph(
        [helper.make_node(op.name, op.inputs, op.outputs, domain=DOMAIN, **op.attributes(options, dtype))],
        "attention",
        [declared(name, value.dtype, value.ndim) for name, value in inputs.items()],
        [declared("y", dtype, 2 if op.layout == "varlen" else 3)],
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid(DOMAIN, 1)]
    model = helper.make_model(graph, functions=[op.function(opset)], opset_imports=opsets, ir_version=10)
    onnx.checker.check_model(model, full_check=True)
    return ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"]).run(None, inputs)[0]


def test_the_names_and_inputs():
    masked = ["", "Bias", "Packed", "PackedBias", "PackedLengths"]
    assert set(NAMES) == {f"MixQAttention{a}{b}" for a in masked for b in ("", "Int8")} | {"MixQAttentionVarlen"}
    assert Attention.named("MixQAttentionBiasInt8").inputs == ("q", "k", "v", "bias")
    assert Attention.named("MixQAttentionPackedLengths").inputs == ("qkv", "lengths")


@pytest.mark.parametrize(("opset", "dtype", "causal"), [(13, np.float32, 0), (21, np.float32, 1), (18, np.float16, 1)])
@pytest.mark.parametrize("name", NAMES)
def test_the_function_computes_the_reference(name, opset, dtype, causal):
    op, options = Attention.named(name), OPTIONS | {"causal": causal}
    inputs = inputs_of(op, dtype)
    y = run_function(op, inputs, options, opset)
    assert y.dtype == dtype
    np.testing.assert_allclose(y, op.reference(inputs, options), atol=1e-5 if dtype == np.float32 else 4e-3)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 64), (1, 65), (7, 3)])
@pytest.mark.parametrize("name", ["MixQAttention", "MixQAttentionBiasInt8"])
def test_the_function_at_edge_lengths(name, queries, keys):
    op, options = Attention.named(name), OPTIONS | {"causal": 1}
    inputs = inputs_of(op, np.float32, queries, keys)
    np.testing.assert_allclose(run_function(op, inputs, options), op.reference(inputs, options), atol=1e-5)


def test_the_reference_is_softmax_over_the_visible_keys():
    op = Attention.named("MixQAttention")
    inputs = inputs_of(op, np.float64, queries=3, keys=5)
    y = op.reference(inputs, OPTIONS | {"causal": 1}).reshape(3, 3, 4, 5)
    for batch, query, head in np.ndindex(3, 3, 4):
        k, v = (inputs[name][batch, head // 2, : query + 3] for name in "kv")
        weights = np.exp(0.4 * k @ inputs["q"][batch, head, query])
        np.testing.assert_allclose(y[batch, query, head], weights / weights.sum() @ v)


def test_hidden_rows_are_zero_and_rows_of_the_lowest_value_are_uniform():
    op = Attention.named("MixQAttentionBias")
    inputs = inputs_of(op, np.float32)
    y = op.reference(inputs, OPTIONS)
    assert not y[0, 0].any()
    np.testing.assert_allclose(y[1, 0], inputs["v"][1].mean(1).repeat(2, axis=0).ravel(), rtol=1e-5)


def test_varlen_is_packed_attention_without_the_padding():
    op = Attention.named("MixQAttentionPackedLengths")
    padded = inputs_of(op, np.float32)
    real = np.arange(70) < padded["lengths"][:, None]
    inputs = {"qkv": padded["qkv"][real], "offsets": np.cumsum([0, *padded["lengths"]])}
    y = Attention.named("MixQAttentionVarlen").reference(inputs, OPTIONS)
    np.testing.assert_allclose(y, op.reference(padded, OPTIONS)[real])


def test_int8_is_not_hurt_by_what_all_keys_share():
    inputs = inputs_of(Attention.named("MixQAttention"), np.float32)
    inputs["k"] += 100
    exact, rounded = (
        Attention.named(name).reference(inputs, OPTIONS) for name in ("MixQAttention", "MixQAttentionInt8")
    )
    assert 1e-4 < np.abs(rounded - exact).max() < 2e-2


@pytest.mark.parametrize(("opset", "dtype", "rotary_size", "interleaved"), [(13, "f", 32, 0), (21, "e", 16, 1)])
@pytest.mark.parametrize("op", [op for op in SOME_OPS if op.name not in NAMES], ids=lambda op: op.name)
def test_the_function_of_each_further_option_computes_the_reference(op, opset, dtype, rotary_size, interleaved):
    sizes = {"head_size": 32, "rotary_size": rotary_size, "interleaved": interleaved}
    node, feed = attention_case(
        op, 3, 9, 9, window=(3, 1, -1e4), dtype=np.dtype(dtype), tables=1 + 2 * interleaved, **sizes
    )
    options = asdict(node.spec)
    expected = op.reference(feed, options)
    np.testing.assert_allclose(run_function(op, feed, options, opset), expected, atol=0.03 if op.int8 else 4e-3)


def test_rope_is_a_rotation_of_each_pair():
    heads, angles = np.arange(1.0, 7), np.array([0.3, 1.1])
    rotated = (heads[:2] + 1j * heads[2:4]) * np.exp(1j * angles)
    tables = (np.tile(table(angles), 2) for table in (np.cos, np.sin))
    np.testing.assert_allclose(apply_rope(heads, *tables, False), [*rotated.real, *rotated.imag, 5, 6])
