"""Each of ONNX Runtime's ops against its standard form, both run in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper
from support.graphs import info

from mixq_onnx import MixQError
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.passes.normalize.expand import FOR_QUANTIZING, expand, for_tensorrt

B, S, H, D, PAST = 2, 5, 4, 16, 3
W = H * D
RANDOM = np.random.default_rng(0)
MASK = np.array([[1, 1, 1, 1, 1], [0, 1, 1, 0, 0]], np.int32)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def ints(*values):
    return np.array(values, np.int32)


def model_of(op_type, inputs, outputs=("y",), domain="com.microsoft", opset=13, **options):
    """An input of None is left out. One of three or more axes has a free batch size."""
    feed = {f"in{number}": value for number, value in enumerate(inputs) if value is not None}
    names = [f"in{number}" if value is not None else "" for number, value in enumerate(inputs)]
    declared = [info(name, ["b", *x.shape[1:]] if x.ndim == 3 else x.shape, x.dtype) for name, x in feed.items()]
    results = [onnx.ValueInfoProto(name=name) for name in outputs if name]
    graph = helper.make_graph(
        [helper.make_node(op_type, names, outputs, "op", domain=domain, **options)], "g", declared, results
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8), feed


def outputs_of(model, feed):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"]).run(None, feed)


def check(*arguments, counted=..., **options):
    model, feed = model_of(*arguments, **options)
    standard = for_tensorrt(prepare(load_model(model))).to_proto()
    assert all(onnx.defs.has(node.op_type, node.domain) for node in standard.graph.node)
    for actual, expected in zip(outputs_of(standard, feed), outputs_of(model, feed), strict=True):
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual[counted], expected[counted], rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("given", [3, 4, 5])
@pytest.mark.parametrize("skip", [(B, S, W), (S, W)], ids=str)
def test_norms_with_a_skip(given, skip):
    inputs = [normal(B, S, W), normal(*skip), normal(W), normal(W), normal(W)][:given]
    check("SkipLayerNormalization", inputs, ["y", "", "", "sum"], epsilon=0.1)
    check("SkipSimplifiedLayerNormalization", inputs[:4], ["y", "", "", "sum"], epsilon=0.1)
    check("SimplifiedLayerNormalization", inputs[:3:2], domain="", epsilon=0.1, axis=2)


@pytest.mark.parametrize("mask", [MASK, None])
@pytest.mark.parametrize("segments", [False, True])
@pytest.mark.parametrize("positions", [None, MASK[:1] * 2])
def test_embeddings_with_their_norm(mask, segments, positions):
    ids, tables = RANDOM.integers(9, size=(B, S), dtype=np.int32), [normal(9, W), normal(7, W)]
    inputs = [ids, MASK if segments else None, *tables, normal(2, W) if segments else None, normal(W), normal(W)]
    check("EmbedLayerNormalization", [*inputs, mask, positions], ["y", "lengths", "sum"], epsilon=0.1)


def test_activations():
    x, bias = normal(B, S, W) * 3, normal(W)
    for op_type, inputs in [("Gelu", [x]), ("BiasGelu", [x, bias]), ("FastGelu", [x]), ("FastGelu", [x, bias])]:
        check(op_type, inputs)
    check("QuickGelu", [x])
    check("QuickGelu", [x], alpha=1.0)


@pytest.mark.parametrize(
    "flags", [(), ("transA",), ("transB",), ("transBatchA", "transB"), ("transBatchB", "transB")], ids=str
)
def test_products(flags):
    check("FusedMatMul", [normal(3, 3, 3, 3), normal(3, 3, 3, 3)], alpha=0.5, **dict.fromkeys(flags, 1))
    check("FusedMatMul", [normal(B, S, W), normal(7, W)], transB=1)


MASKS = {"none": None, "ends": ints(5, 2), "starts": ints(5, 4, 0, 1), "keys": MASK, "whole": np.stack([MASK] * S, 1)}


@pytest.mark.parametrize("mask", MASKS)
def test_attention_under_every_mask(mask):
    x, weight, bias = normal(B, S, W), normal(W, 3 * W) / 8, normal(3 * W)
    check("Attention", [x, weight, bias, MASKS[mask]], num_heads=H)
    if mask != "starts":
        check("MultiHeadAttention", [x, normal(B, S, W), normal(B, S, W), bias, MASKS[mask]], num_heads=H, scale=0.1)


def test_attention_with_other_widths_a_bias_or_a_cache():
    x, widths = normal(B, S, W), [32, 32, 48]
    inputs = [x, normal(W, 112) / 8, normal(112), None, None, normal(1, H, S, S)]
    check("Attention", inputs, num_heads=H, qkv_hidden_sizes=widths, unidirectional=1)
    inputs = [x, normal(W, 3 * W) / 8, normal(3 * W), None, normal(2, B, H, PAST, D)]
    check("Attention", inputs, ["y", "present"], num_heads=H, unidirectional=1)
    inputs = [x, normal(B, S, W), normal(B, S, W), None, None, None, normal(B, H, PAST, D), normal(B, H, PAST, D)]
    check("MultiHeadAttention", inputs, ["y", "keys", "values"], num_heads=H, unidirectional=1)
    check("MultiHeadAttention", [x, normal(B, H, 9, D), normal(B, H, 9, D), normal(3 * W)], num_heads=H)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [np.array([3]), MASK.astype(np.int64)], ids=["first", "all"])
def test_rotary_positions(interleaved, positions):
    tables = [normal(12, D // 2), normal(12, D // 2)]
    for x in (normal(B, S, W), normal(B, H, S, D)):
        check("RotaryEmbedding", [x, positions, *tables], interleaved=interleaved)
    part = [x, positions, *(table[:, :4].copy() for table in tables)]
    check("RotaryEmbedding", part, interleaved=interleaved, num_heads=H, rotary_embedding_dim=8)


@pytest.mark.parametrize(
    "options", [{}, {"do_rotary": 1}, {"local_window_size": 2, "softcap": 1.5, "scale": 0.3}], ids=str
)
@pytest.mark.parametrize(("batch", "tokens", "past"), [(B, S, 0), (B, 1, PAST), (1, S, PAST)])
def test_grouped_queries_over_a_cache(options, batch, tokens, past):
    rest = [
        normal(batch, 2, past, D),
        normal(batch, 2, past, D),
        ints(*[past + tokens - 1] * batch),
        ints(past + tokens),
    ]
    rest += [normal(12, D // 2), normal(12, D // 2)] if "do_rotary" in options else []
    apart = [normal(batch, tokens, width) for width in (W, 2 * D, 2 * D)]
    for first in (apart, [np.concatenate(apart, -1), None, None]):
        check("GroupQueryAttention", first + rest, ["y", "keys", "values"], num_heads=H, kv_num_heads=2, **options)


@pytest.mark.parametrize(("tokens", "past", "last"), [(S, 0, (4, 2)), (1, 4, (4, 2)), (1, 8, (4, 2))])
def test_grouped_queries_in_sequences_of_different_lengths(tokens, past, last):
    inputs = [
        normal(B, tokens, W + 4 * D),
        None,
        None,
        normal(B, 2, past, D),
        normal(B, 2, past, D),
        ints(*last),
        ints(5),
    ]
    inputs += [normal(12, D // 2), normal(12, D // 2)]
    options = {"num_heads": H, "kv_num_heads": 2, "do_rotary": 1}
    model, feed = model_of("GroupQueryAttention", inputs, ["y", "keys", "values"], **options)
    actual, expected = (outputs_of(m, feed) for m in (for_tensorrt(prepare(load_model(model))).to_proto(), model))
    np.testing.assert_allclose(actual[0][:, :3], expected[0][:, :3], atol=2e-4)
    for cache, wanted in zip(actual[1:], expected[1:], strict=True):
        assert cache.shape == wanted.shape
        np.testing.assert_allclose(cache[:, :, :3], wanted[:, :, :3], atol=2e-4)


@pytest.mark.parametrize(
    ("op_type", "inputs", "outputs", "options", "reason"),
    [
        ("SkipLayerNormalization", [(B, S, W), (B, S, W), (W,)], ["y", "mean"], {}, "its output 'mean' is used"),
        ("Attention", [(B, S, W), (W, 3 * W), (3 * W,)], ["y"], {"do_rotary": 1}, "its attribute do_rotary is not"),
        ("MultiHeadAttention", [(B, S, H, 3, D)], ["y"], {"num_heads": H}, "packed into one input"),
    ],
)
def test_what_has_no_standard_form_stays_and_is_named(op_type, inputs, outputs, options, reason):
    model = prepare(load_model(model_of(op_type, [normal(*shape) for shape in inputs], outputs, **options)[0]))
    same, (declined,), _ = expand(model, FOR_QUANTIZING)
    assert (same is model, reason in declined.reason) == (True, True)
    with pytest.raises(MixQError, match=f"1 {op_type}: .*{reason}"):
        for_tensorrt(model)


def test_an_op_with_no_rule_is_named_for_tensorrt():
    with pytest.raises(MixQError, match=r"1 BiasSoftmax: it has no standard form here\n.*--runtime onnxruntime"):
        for_tensorrt(prepare(load_model(model_of("BiasSoftmax", [normal(B, W)] * 2, is_inner_broadcast=0)[0])))
