"""Random attention nodes and their inputs."""

import numpy as np
from onnx import helper

from mixq_onnx.plugins.launch.attention_node import AttentionNode
from mixq_onnx.plugins.launch.attention_spec import AttentionSpec


def attention_case(
    op, batch, queries, keys, *, heads=6, kv_heads=2, head_size=64, scale=None, causal=0, dtype=np.float16
):
    """The first sequence has the whole length, and the second, where lengths differ, is empty."""
    random, scale = np.random.default_rng(0), head_size**-0.5 if scale is None else scale
    element_type = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    spec = AttentionSpec(op.name, element_type, heads, kv_heads, head_size, scale, causal)
    lengths = np.array([keys, 0, *random.integers(0, keys + 1, batch)][:batch], np.int32)
    shapes = {
        "q": (batch, heads, queries, head_size),
        "k": (batch, kv_heads, keys, head_size),
        "v": (batch, kv_heads, keys, head_size),
        "qkv": (*((lengths.sum(),) if op.layout == "varlen" else (batch, queries)), spec.packed_width),
        "bias": (batch, heads, queries, keys),
    }
    feed = {name: (random.standard_normal(shapes[name]) + 0.5).astype(dtype) for name in op.inputs if name in shapes}
    feed |= {"lengths": lengths, "offsets": np.cumsum([0, *lengths], dtype=np.int32)}
    return AttentionNode(spec), {name: feed[name] for name in op.inputs}
