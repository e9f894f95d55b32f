"""GroupQueryAttention becomes a MixQ node on loading."""

import logging

import numpy as np
import onnx
import pytest
from support.graphs import Builder

import mixq_onnx
from mixq_onnx.execution.cpu import open_session
from mixq_onnx.execution.cuda import for_kernels
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.passes.order import fuse_cached_attention

WIDTH, HEADS, KV_HEADS = 64, 4, 2
CACHES = ["past_key", "past_value"]
OUTPUTS = ["y", "present_key", "present_value"]


def grouped(*, packed=True, size=16, rotary=16, last=("batch",), dtype=np.float16, more=(), outputs=OUTPUTS, **options):
    b, widths = Builder(dtype), [count * size for count in (HEADS, KV_HEADS, KV_HEADS)]
    parts = [b.linear("x", WIDTH, sum(widths)), "", ""] if packed else [b.linear("x", WIDTH, n) for n in widths]
    angles = np.random.default_rng(0).uniform(0, 7, (32, rotary // 2))
    tables = [b.constant(wave(angles).astype(dtype)) if rotary else "" for wave in (np.cos, np.sin)]
    options = {"num_heads": HEADS, "kv_num_heads": KV_HEADS, "do_rotary": int(rotary > 0), **options}
    inputs = *parts, *CACHES, "last", "total", *tables, *more
    b.op("GroupQueryAttention", *inputs, out=outputs, domain="com.microsoft", **options)
    shapes = {"x": ["batch", "tokens", WIDTH], **dict.fromkeys(CACHES, ("batch", KV_HEADS, "past", size))}
    results = {"y": ["batch", "tokens", widths[0]], **dict.fromkeys(outputs[1:], ("batch", KV_HEADS, "keys", size))}
    model = b.model(shapes, results)
    for name, shape in [("last", last), ("total", [])]:
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.INT32, shape))
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def assert_same_answers(model, other, last=(2,)):
    random = np.random.default_rng(1)
    shapes = {"x": (2, 1, WIDTH), **dict.fromkeys(CACHES, (2, KV_HEADS, 6, 16))}
    feed = {name: random.standard_normal(shape).astype(np.float16) for name, shape in shapes.items()}
    feed |= {"last": np.full(last, 6, np.int32), "total": np.array(7, np.int32)}
    for actual, expected in zip(*(open_session(each).run(None, feed) for each in (model, other)), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("options", "types"),
    [
        ({}, ["MixQAttentionCachedRotary"]),
        (
            {"rotary_interleaved": 1, "scale": 0.7, "local_window_size": -1, "softcap": 0.0},
            ["MixQAttentionCachedRotary"],
        ),
        ({"rotary": 0}, ["MixQAttentionCached"]),
        (
            {"local_window_size": 4, "softcap": 2.0, "smooth_softmax": 1},
            ["MixQAttentionCachedRotaryWindowedCappedSinks"],
        ),
        ({"packed": False}, ["Concat", "MixQAttentionCachedRotary"]),
        ({"last": ["batch", 1]}, ["Reshape", "MixQAttentionCachedRotary"]),
    ],
    ids=str,
)
def test_the_new_node_computes_the_same(options, types):
    source = grouped(**options)
    fused = fuse_cached_attention(prepare(load_model(source))).model.to_proto()
    onnx.checker.check_model(fused, full_check=True)
    assert [node.op_type for node in fused.graph.node if node.op_type not in ("MatMul", "Add", "Constant")] == types
    assert_same_answers(fused, source, (2, 1) if "last" in options else (2,))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"causal": 0}, "not causal"),
        ({"k_quant_type": "PER_TENSOR"}, "its cache is quantized, but not to INT8"),
        ({"more": ["last"]}, "position ids are not [batch, tokens]"),
        ({"more": ["", "last"]}, "it has a bias"),
        ({"more": [*[""] * 5, "last"]}, "only one of Q and K has a norm"),
        ({"outputs": ["y"]}, "one cache and give the next"),
        ({"dtype": np.float32}, "not in fp16 or bf16"),
        ({"size": 512}, "heads of 512 values"),
        ({"rotary": 8}, "RoPE to 8 of them"),
        ({"scale": -1.0}, "its scale is -1"),
    ],
    ids=str,
)
def test_what_the_kernels_lack_is_declined(options, reason):
    model = prepare(load_model(grouped(**options)))
    same, (match,), _ = fuse_cached_attention(model)
    assert (same is model, reason in match.reason) == (True, True)


def test_keys_of_other_tokens_are_declined():
    model = grouped(packed=False)
    model.graph.input.append(onnx.helper.make_tensor_value_info("k", onnx.TensorProto.FLOAT16, ["batch", "new", 32]))
    model.graph.node[-1].input[1] = "k"
    (match,) = fuse_cached_attention(prepare(load_model(model))).matches
    assert "may differ in number" in match.reason


@pytest.mark.parametrize("capabilities", [[80], [89, 90], [90]], ids=str)
def test_every_gpu_gets_it_and_merged_layers_need_no_copy(capabilities):
    quantized = load_model(mixq_onnx.quantize(grouped(packed=False), scheme="w8a16").model)
    ready, nodes = for_kernels(quantized, capabilities)
    assert (len(ready.proto.graph.node), nodes[1].op.name) == (2, "MixQAttentionCachedRotary")
    assert_same_answers(ready, quantized)
    assert for_kernels(ready, capabilities)[1] == nodes


def test_the_log_says_why_a_node_stays(caplog):
    quantized = mixq_onnx.quantize(grouped(causal=0), scheme="w8a16").model
    with caplog.at_level(logging.INFO, "mixq_onnx"):
        for_kernels(load_model(quantized), [90])
    assert "keeps ONNX Runtime's GroupQueryAttention, as it is not causal" in caplog.text
