"""The attention kernels against the float64 reference. Outputs and the workspace start out as NaN."""

from dataclasses import asdict, replace

import ml_dtypes
import numpy as np
import pytest
from support.attention_cases import SOME_OPS, attention_case
from support.gpu import every_tactic, needs_gpu

from mixq_onnx.ops.attention import Attention
from mixq_onnx.plugins.launch.resident import Resident

pytestmark = needs_gpu

SEPARATE = Attention("separate")


def check(node, feed):
    expected = node.op.reference(feed, asdict(node.spec))
    tolerance = (1.5e-2 if node.spec.type_name == "BFLOAT16" else 4e-3) + 1.5e-2 * node.op.int8
    for tactic in every_tactic(node):
        actual = Resident(node, {}).run(feed, tactic)["y"].astype(np.float64)
        actual = actual[: feed["offsets"][-1]] if "offsets" in feed else actual
        assert actual.shape == expected.shape
        excess = np.abs(actual - expected) - tolerance * np.abs(expected).max(-1, keepdims=True)
        assert excess.max(initial=0) <= 0, f"{tactic} at {np.unravel_index(excess.argmax(), excess.shape)}"


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("op", SOME_OPS, ids=lambda op: op.name)
def test_every_op_on_edge_lengths(op, causal):
    for batch, length in [(1, 1), (3, 17), (2, 128), (4, 193), (2, 700), (0, 5), (2, 0)]:
        check(*attention_case(op, batch, length, length, causal=causal))


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize("head_size", [1, 37, 32, 80, 128, 256])
def test_head_sizes_and_types(head_size, dtype, int8):
    check(*attention_case(Attention("packed", int8=int8), 2, 300, 300, head_size=head_size, causal=1, dtype=dtype))


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("op", [op for op in SOME_OPS if op.layout == "separate"], ids=lambda op: op.name)
def test_cross_attention_and_few_tokens_over_a_long_cache(op, causal):
    for queries, keys in [(1, 5000), (5, 1025), (1, 3), (150, 40), (40, 333), (3, 0)]:
        check(*attention_case(op, 2, queries, keys, causal=causal))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("heads", "kv_heads", "head_size"), [(7, 1, 128), (2, 2, 256), (24, 2, 80), (3, 1, 37)])
def test_a_long_cache_with_any_sharing_of_heads(heads, kv_heads, head_size, dtype):
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_size": head_size}
    for queries, keys in [(1, 511), (1, 512), (6, 1300)]:
        check(*attention_case(SEPARATE, 2, queries, keys, causal=1, dtype=dtype, **sizes))


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize("op", [SEPARATE, Attention("varlen")], ids=lambda op: op.name)
def test_many_tiles_for_each_block(op, causal):
    check(*attention_case(op, 37, 330, 330, heads=8, kv_heads=8, head_size=16, causal=causal))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 1, 1), (1, 6, 90), (2, 1, 90)], ids=str)
def test_masks_with_holes_left_padding_and_nothing_visible(shape, dtype):
    node, feed = attention_case(Attention("separate", "bias"), 2, 90, 600, dtype=dtype)
    for hidden in (-np.inf, ml_dtypes.finfo(dtype).min):
        bias = np.where(np.random.default_rng(0).random((*shape, 600)) < 0.3, hidden, 0).astype(dtype)
        bias[..., :300] = bias[1:, :, :5] = bias[:, :, 50:55] = hidden
        check(node, feed | {"bias": bias})


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize(("length", "head_size"), [(7, 32), (127, 32), (128, 64), (385, 64), (300, 128), (150, 256)])
def test_a_bias_of_one_row_for_each_sequence(length, head_size, causal):
    node, feed = attention_case(Attention("packed", "bias"), 4, length, length, head_size=head_size, causal=causal)
    for hidden in (-np.inf, -65504, -10000):
        bias = feed["bias"][:, :1, :1].copy()
        bias[0, ..., length // 3 :] = bias[1, ..., : length // 2] = bias[2] = hidden
        check(node, feed | {"bias": bias})


@pytest.mark.parametrize(("length", "head_size"), [(5, 64), (150, 64), (200, 128), (70, 256)])
def test_rows_past_the_last_sequence_may_hold_anything(length, head_size):
    node, feed = attention_case(Attention("varlen"), 5, length, length, head_size=head_size)
    check(node, feed | {"qkv": np.pad(feed["qkv"], ((0, 300), (0, 0)), constant_values=np.nan)})


@pytest.mark.parametrize("scale", [0.0, -0.2, 3.0])
def test_scales_that_flatten_reverse_or_sharpen(scale):
    check(*attention_case(SEPARATE, 1, 200, 500, scale=scale, causal=1))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32])
@pytest.mark.parametrize(("normed", "rope"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize(
    ("head_size", "rotary_size", "interleaved"), [(128, 128, 0), (80, 48, 0), (256, 64, 1), (24, 16, 1)]
)
def test_a_norm_and_rope_on_any_part_of_any_head(head_size, rotary_size, interleaved, normed, rope, dtype):
    sizes = {"head_size": head_size, "rotary_size": rotary_size, "interleaved": interleaved}
    check(*attention_case(Attention("packed", normed=normed, rope=rope), 3, 70, 70, tables=3, dtype=dtype, **sizes))


@pytest.mark.parametrize("head_size", [64, 128])
@pytest.mark.parametrize("shared", [(), (0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize(("queries", "keys"), [(8, 8), (136, 136), (33, 520), (700, 72)])
def test_a_bias_that_comes_in_tiles(queries, keys, shared, head_size):
    node, feed = attention_case(Attention("separate", "bias"), 3, queries, keys, head_size=head_size)
    feed["bias"][..., 1::3] = -np.inf
    check(node, feed | {"bias": feed["bias"][tuple(slice(1 if axis in shared else None) for axis in range(2))]})


WINDOWS = [(64, 64), (-1, 0), (127, 0), (3, 2), (0, 0), (200, -1), (300, 700)]


@pytest.mark.parametrize(("dtype", "head_size"), [(np.float16, 64), (ml_dtypes.bfloat16, 128), (np.float32, 32)])
@pytest.mark.parametrize("sizes", WINDOWS, ids=str)
def test_a_window_with_padding_on_either_side_or_in_holes(sizes, dtype, head_size):
    for hidden in (-np.inf, float(ml_dtypes.finfo(dtype).min)):
        op, given = Attention("packed", "bias", windowed=True), {"dtype": dtype, "head_size": head_size}
        node, feed = attention_case(op, 5, 650, 650, window=(*sizes, hidden), heads=2, kv_heads=1, **given)
        bias = np.zeros_like(feed["bias"])
        bias[1, ..., 270:] = bias[2, ..., :333] = bias[3, ..., 100:480] = bias[3, ..., 500::2] = bias[4] = hidden
        check(node, feed | {"bias": bias})


@pytest.mark.parametrize("layout", ["packed", "varlen"])
@pytest.mark.parametrize("sizes", WINDOWS, ids=str)
def test_a_window_without_padding(sizes, layout):
    check(*attention_case(Attention(layout, windowed=True), 5, 650, 650, window=(*sizes, -np.inf), heads=2, kv_heads=1))


@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("longest", [8, 203, 520])
def test_sequences_end_to_end_with_any_bias(longest, head_size):
    node, feed = attention_case(Attention("varlen", "bias"), 5, longest, longest, head_size=head_size)
    bias = feed["bias"]
    wider = np.pad(bias[:1, :1], [(0, 0), (0, 0), (0, 8), (0, 8)], constant_values=9)
    for given in (bias, bias[:1], wider, bias[:, :1, :1], np.where(bias[:, :1, :1] > 2, -np.inf, 0).astype(bias.dtype)):
        check(node, feed | {"bias": given})


@pytest.mark.parametrize("sizes", [(64, 64), (-1, 0)], ids=str)
def test_a_window_over_sequences_end_to_end_that_keep_some_padding(sizes):
    op = Attention("varlen", "bias", windowed=True)
    node, feed = attention_case(op, 5, 650, 650, window=(*sizes, -65504.0), heads=2, kv_heads=1)
    bias = np.zeros_like(feed["bias"])
    bias[0, ..., :333] = bias[2] = bias[3, ..., 5::2] = -65504
    check(node, feed | {"bias": bias})


@pytest.mark.parametrize(("softcap", "scale"), [(50.0, 0.125), (50.0, 4.0), (0.5, 0.125)])
def test_a_soft_cap_alone(softcap, scale):
    node, feed = attention_case(Attention("packed", capped=True), 2, 300, 300, causal=1, scale=scale)
    check(replace(node, spec=replace(node.spec, softcap=softcap)), feed)


@pytest.mark.parametrize(("queries", "keys"), [(200, 200), (1, 3000), (40, 0)])
def test_sinks_alone_of_any_size(queries, keys):
    node, feed = attention_case(Attention("separate", sinks=True), 2, queries, keys, causal=1)
    check(node, feed | {"sinks": np.array([-np.inf, -65504, -3, 0, 6, 11], np.float16)})
