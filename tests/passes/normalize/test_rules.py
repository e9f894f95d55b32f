"""Each of ONNX Runtime's ops against its standard form, both run in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import helper
from support.graphs import info

from mixq_onnx import MixQError
from mixq_onnx.execution.cpu import open_session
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


def check(*arguments, real=..., **options):
    model, feed = model_of(*arguments, **options)
    standard = for_tensorrt(prepare(load_model(model))).to_proto()
    assert all(onnx.defs.has(node.op_type, node.domain) for node in standard.graph.node)
    for actual, expected in zip(outputs_of(standard, feed), outputs_of(model, feed), strict=True):
        assert actual.shape == expected.shape
        assert np.isfinite(actual).all()
        counted = real if actual.ndim == 3 else ...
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


GROUPED = [
    {},
    {"do_rotary": 1},
    {"do_rotary": 1, "rotary_interleaved": 1, "causal": 0},
    {"causal": 0, "softcap": -1.0, "smooth_softmax": 0, "qk_output": 0, "k_quant_type": "NONE"},
    {"local_window_size": 3},
    {"smooth_softmax": 1},
    {"local_window_size": 2, "softcap": 1.5, "scale": 0.3},
]


@pytest.mark.parametrize("options", GROUPED, ids=str)
@pytest.mark.parametrize(
    ("tokens", "rows", "lengths"),
    [(S, None, (S, 2)), (S, 0, (S, 2)), (S, 8, (S, 1)), (1, 4, (5, 3)), (1, 8, (5, 3)), (S, 3, (8,)), (2, 9, (5,))],
    ids=str,
)
def test_grouped_queries_over_a_cache_whose_unused_rows_hold_nan(options, tokens, rows, lengths):
    caches = [None if rows is None else normal(len(lengths), 2, rows, D) for _ in range(2)]
    for cache in caches if rows else ():
        for sequence, length in zip(cache, lengths, strict=True):
            sequence[:, max(length - tokens, 0) :] = np.nan
    rest = [*caches, ints(*lengths) - 1, ints(max(lengths))]
    rest += [normal(12, D // 2), normal(12, D // 2)] if "do_rotary" in options else []
    apart = [normal(len(lengths), tokens, width) for width in (W, 2 * D, 2 * D)]
    # ONNX Runtime's own kernels disagree on what a padded query sees through a window.
    real = np.arange(tokens) < np.array(lengths)[:, None] if "local_window_size" in options else ...
    options = {"num_heads": H, "kv_num_heads": 2, **options}
    for first in (apart, [np.concatenate(apart, -1), None, None]):
        check("GroupQueryAttention", first + rest, ["y", "keys", "values"], real=real, **options)


def grouped_inputs(tokens, rows, lengths, **later):
    """`later` has the inputs after RoPE's tables, by name."""
    names = "position_ids", "bias", "sinks", "k_scale", "v_scale", "q_gamma", "k_gamma", "query_seqlens"
    caches, tables = [normal(len(lengths), 2, rows, D) for _ in "kv"], [normal(40, D // 2) for _ in "cs"]
    sizes = ints(*lengths) - 1, ints(max(lengths))
    return [normal(len(lengths), tokens, W + 4 * D), None, None, *caches, *sizes, *tables, *map(later.get, names)]


ROTARY = {"num_heads": H, "kv_num_heads": 2, "do_rotary": 1}


@pytest.mark.parametrize(("tokens", "rows", "lengths"), [(S, 0, (S, S)), (1, 8, (9, 9)), (3, 4, (7,))], ids=str)
def test_grouped_queries_with_sinks_and_positions_of_their_own(tokens, rows, lengths):
    later = {"sinks": normal(H), "position_ids": RANDOM.integers(0, 30, (len(lengths), tokens))}
    check("GroupQueryAttention", grouped_inputs(tokens, rows, lengths, **later), ["y", "keys", "values"], **ROTARY)


@pytest.mark.parametrize("capacity", [4, 7])
@pytest.mark.parametrize(
    ("tokens", "lengths", "real"),
    [
        *((3, (3, 3), None), (13, (13, 13), None), (1, (3, 4, 5, 8, 9, 23), None), (6, (17,), None)),
        (6, (19, 2, 9, 12), (6, 2, 0, 1)),
    ],
    ids=str,
)
def test_a_cache_that_slides_with_its_window(tokens, lengths, real, capacity):
    inputs = grouped_inputs(tokens, capacity, lengths, query_seqlens=real and ints(*real))
    options = ROTARY | {"local_window_size": 4, "sliding_window_cache": 1}
    model, feed = model_of("GroupQueryAttention", inputs, ["y", "keys", "values"], **options)
    standard = for_tensorrt(prepare(load_model(model))).to_proto()
    (y, *caches), (expected, *expected_caches) = outputs_of(standard, feed), outputs_of(model, feed)
    is_real = np.arange(tokens) < np.array(real or lengths)[:, None]
    np.testing.assert_allclose(y[is_real], expected[is_real], atol=2e-4)
    for cache, expected_cache in zip(caches, expected_caches, strict=True):
        is_kept = cache.any(-1)
        assert (is_kept.sum(-1).min(-1) >= np.minimum(lengths, 4)).all()
        np.testing.assert_allclose(cache[is_kept], expected_cache[is_kept], atol=2e-4)


def test_chunks_of_uneven_lengths_after_a_cache():
    real = ints(3, 1, 0)
    inputs = grouped_inputs(3, 12, (9, 4, 5), query_seqlens=real)
    check("GroupQueryAttention", inputs, ["y", "keys", "values"], real=np.arange(3) < real[:, None], **ROTARY)


def test_the_cpu_runs_norms_on_heads_as_if_they_came_before_the_node():
    gammas, epsilons = {"q_gamma": normal(D), "k_gamma": normal(D)}, {"qk_norm_epsilon": 0.5, "k_norm_epsilon": 2.0}
    inputs = grouped_inputs(S, 0, (S, S), **gammas)
    model, feed = model_of("GroupQueryAttention", inputs, **ROTARY, **epsilons)
    heads = inputs[0].reshape(B, S, H + 4, D).copy()
    parts = heads[:, :, :H], heads[:, :, H : H + 2]
    for part, gamma, epsilon in zip(parts, gammas.values(), epsilons.values(), strict=True):
        part *= gamma / np.sqrt((part**2).mean(-1, keepdims=True) + epsilon)
    expected = outputs_of(*model_of("GroupQueryAttention", [heads.reshape(B, S, -1), *inputs[1:9]], **ROTARY))
    np.testing.assert_allclose(open_session(model).run(None, feed), expected, atol=2e-4)


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("mask", ["none", "ends", "keys"])
@pytest.mark.parametrize(
    ("queries", "keys", "past"), [(5, 9, 3), (5, 9, 0), (5, 2, 3), (5, 3, 0), (1, 4, 2), (4, 4, 2)]
)
def test_attention_with_more_or_fewer_keys_than_queries(causal, mask, queries, keys, past):
    total = keys + past
    masks = {"none": None, "ends": ints(total, 2), "keys": (np.arange(total) != [[1], [2]]).astype(np.int32)}
    inputs = [normal(B, queries, W), normal(B, keys, W), normal(B, keys, W), normal(3 * W), masks[mask]]
    inputs += [normal(B, 1, queries, total), *(normal(B, H, past, D) for _ in range(2 if past else 0))]
    options = {"num_heads": H, "unidirectional": causal, "mask_filter_value": -3.0}
    check("MultiHeadAttention", inputs, ["y", "keys", "values"], **options)
    model = prepare(load_model(model_of("MultiHeadAttention", inputs, ["y", "keys", "values"], **options)[0]))
    assert (expand(model, FOR_QUANTIZING).model is model) == (causal and queries != keys)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"unheard_of": 0}, "its attribute unheard_of is not"),
        ({"sliding_window_cache": 1}, "lacks a cache, a causal mask or a window"),
        ({"local_window_size": 0}, "local_window_size=0"),
        ({"kv_num_heads": 0}, "4 heads of queries and 0 of keys"),
        ({"num_heads": None}, "no attribute num_heads"),
    ],
    ids=str,
)
def test_an_attribute_that_no_rule_reads_must_have_its_default(options, reason):
    inputs = [normal(B, S, W + 4 * D), None, None, None, None, ints(4, 4), ints(5)]
    model, _ = model_of("GroupQueryAttention", inputs, **{"num_heads": H, "kv_num_heads": 2, **options})
    with pytest.raises(MixQError, match=reason):
        for_tensorrt(prepare(load_model(model)))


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
