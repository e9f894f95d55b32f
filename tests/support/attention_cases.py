"""Random attention nodes and their inputs."""

from dataclasses import asdict

import numpy as np
from onnx import helper
from support.graphs import info

from mixq_onnx.graph.model import dtype_of
from mixq_onnx.ops import Attention, CachedAttention
from mixq_onnx.ops.builder import DOMAIN, MICROSOFT
from mixq_onnx.plugins.launch.attention_node import AttentionNode
from mixq_onnx.plugins.launch.attention_spec import AttentionSpec
from mixq_onnx.plugins.launch.cache_spec import CachedSpec
from mixq_onnx.plugins.launch.cached_attention import CachedAttentionNode

SOME_OPS = [
    op for op in Attention.variants() if op.normed == op.rope and op.capped == op.sinks and not (op.rope and op.sinks)
]
"""Every layout and mask, with the options that are independent of each other taken in pairs."""


def attention_case(
    op,
    batch,
    queries,
    keys,
    *,
    heads=6,
    kv_heads=2,
    head_size=64,
    scale=None,
    causal=0,
    dtype=np.float16,
    rotary_size=32,
    interleaved=0,
    tables=1,
    window=(20, 9, -30000.0),
):
    """The first sequence has the whole length, and the second, where lengths differ, is empty."""
    random, scale = np.random.default_rng(0), head_size**-0.5 if scale is None else scale
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    options = {"epsilon": 2.0**-10, "softcap": 3.0, "rotary_size": rotary_size, "interleaved": interleaved}
    if op.windowed:  # A causal window ends at its query.
        options |= {"left": window[0], "right": 0 if causal else window[1], "outside": window[2]}
        causal = 0
    options = {name: value for name, value in options.items() if name in op.options}
    spec = AttentionSpec(op.name, element_type, heads, kv_heads, head_size, scale, causal, **options)
    lengths = np.array([keys, 0, *random.integers(0, keys + 1, batch)][:batch], np.int32)
    shapes = {
        "q": (batch, heads, queries, head_size),
        "k": (batch, kv_heads, keys, head_size),
        "v": (batch, kv_heads, keys, head_size),
        "qkv": (*((lengths.sum(),) if op.layout == "varlen" else (batch, queries)), spec.packed_width),
        "bias": (batch, 1, 1, keys) if op.windowed else (batch, heads, queries, keys),
        "sinks": (heads,),
    }
    feed = {name: (random.standard_normal(shapes[name]) + 0.5).astype(dtype) for name in op.inputs if name in shapes}
    if op.replacing:  # Every third query has all its keys hidden, and the others some.
        feed["bias"][..., ::3, :] = feed["bias"][..., 1::2] = -65536 if np.dtype(dtype).name == "bfloat16" else -65504
    angles = random.uniform(0, 7, (*((tables, queries) if op.layout == "packed" else (lengths.sum(),)), rotary_size))
    feed |= {"cos": np.cos(angles).astype(dtype), "sin": np.sin(angles).astype(dtype)}
    feed |= {"gamma": random.uniform(0.5, 1.5, (heads + kv_heads, head_size)).astype(dtype)}
    feed |= {"lengths": lengths, "offsets": np.cumsum([0, *lengths], dtype=np.int32)}
    return AttentionNode(spec), {name: feed[name] for name in op.inputs}


def cached_case(
    tokens,
    lengths,
    past,
    *,
    heads=6,
    kv_heads=2,
    head_size=64,
    rotary_size=32,
    interleaved=0,
    dtype=np.float16,
    keys_seen=50,
    **kinds,
):
    """`lengths` count each sequence's old and new tokens, and `kinds` are the op's options. Unused rows hold NaN.

    `past` is the rows of the cache, or of a page. `tokens` is a number, or each sequence's for a paged or chunked op.
    """
    random, op = np.random.default_rng(0), CachedAttention(rotary=rotary_size > 0, **kinds)
    lengths, longest = np.array(lengths, np.int32), int(np.max(tokens))
    counts, total = np.minimum(tokens, lengths).astype(np.int32), max([longest, *lengths])
    options = {"rotary_size": rotary_size, "interleaved": interleaved, "window": keys_seen, "softcap": 3.0}
    options |= {"query_epsilon": 0.25, "key_epsilon": 0.25 if op.paged else 0.5}
    sizes = helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), heads, kv_heads, head_size, 0.9 * head_size**-0.5
    spec = CachedSpec(op.name, *sizes, **{name: value for name, value in options.items() if name in op.options})
    feed = {"total_length": np.array(total, np.int32), "last_positions": lengths - 1, "real_tokens": counts}
    feed |= {"most_tokens": np.array([longest, total], np.int32), "past_lengths": lengths - counts}
    feed |= {"offsets": np.cumsum([0, *counts], dtype=np.int32)}
    feed |= {"position_ids": random.integers(3 if total == longest else total, size=(len(lengths), longest))}
    columns = -(-total // past) if op.paged else 1
    is_old = np.arange(columns * past)[:, None] < (lengths - counts)[:, None, None, None]
    for part in ("key", "value"):
        feed[f"{part}_scale"] = scale = random.uniform(0.02, 0.04, (kv_heads, 1, head_size)).astype(np.float32)
        cache = random.standard_normal((len(lengths), kv_heads, columns * past, head_size), np.float32) + 0.5
        codes = (is_old * cache / scale).clip(-128, 127).astype(np.int8)
        feed[f"past_{part}"] = codes if op.int8 else np.where(is_old, cache, np.nan).astype(dtype)
    if op.paged:
        order = random.permutation(len(lengths) * columns)
        is_used = past * np.arange(columns) < lengths[:, None]
        feed["page_table"] = np.where(is_used, np.argsort(order).reshape(-1, columns), -1).astype(np.int32)
        for name in ("past_key", "past_value"):
            feed[name] = feed[name].swapaxes(1, 2).reshape(-1, past, kv_heads, head_size)[order]
    rows, angles = (
        (counts.sum(),) if op.paged else (len(lengths), longest),
        random.uniform(0, 7, (total + 3, rotary_size // 2)),
    )
    floats = {"qkv": random.standard_normal((*rows, (heads + 2 * kv_heads) * head_size)) + 0.5}
    floats |= {"cos": np.cos(angles), "sin": np.sin(angles), "sinks": random.uniform(-1, 3, heads)}
    floats |= {f"{part}_gamma": random.uniform(0.5, 1.5, head_size) for part in ("query", "key")}
    feed |= {name: array.astype(dtype) for name, array in floats.items()}
    return CachedAttentionNode(spec), {name: feed[name] for name in op.inputs}


def model_of(node, feed):
    """Return a model that is this attention node alone."""
    op, dtype = node.op, node.spec.numpy_type
    proto = helper.make_node(op.name, op.inputs, op.outputs, domain=DOMAIN, **op.attributes(asdict(node.spec), dtype))
    inputs = [info(name, [None] * array.ndim, array.dtype) for name, array in feed.items()]
    outputs = [info(name, None, dtype_of(kind)) for name, kind in op.output_types(node.spec.dtype).items()]
    graph = helper.make_graph([proto], "attention", inputs, outputs)
    opsets = [helper.make_opsetid(*entry) for entry in (("", 18), (DOMAIN, 1), (MICROSOFT, 1))]
    return helper.make_model(graph, functions=[op.function(18)], opset_imports=opsets, ir_version=10)
