"""These expand ONNX Runtime's Attention and MultiHeadAttention. Heads are [batch, heads, tokens, head size]."""

import numpy as np
from onnx import TensorProto

from mixq_onnx.ops.builder import Builder
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.normalize.call import Call, size_of, with_bias

_OPTIONS = "num_heads", "unidirectional", "scale", "mask_filter_value"


def attention(b: Builder, call: Call) -> list[str]:
    """Its weight becomes one layer for Q, K and V."""
    x, weight, bias, mask, past, scores_bias = call.inputs(6)
    heads, causal, scale, masked, widths = call.options(*_OPTIONS, "qkv_hidden_sizes")
    widths = widths or [call.width(weight) // 3] * 3
    parts = b.several(3, "Split", with_bias(b, b("MatMul", x, weight), bias), widths, axis=-1)
    q, k, v = (by_head(b, part, heads, width) for part, width in zip(parts, widths, strict=True))
    if past:
        k, v = (b("Concat", b("Gather", past, index), new, axis=2) for index, new in enumerate((k, v)))
    biases = [scores_bias, _mask_bias(b, call, mask, masked, q, k), _causal_bias(b, call, q, k) if causal == 1 else ""]
    y = attend(b, call, q, k, v, scale or (widths[0] // heads) ** -0.5, biases)
    return [merged(b, y, widths[2]), b("Concat", b("Unsqueeze", k, [0]), b("Unsqueeze", v, [0]), axis=0)]


def multi_head_attention(b: Builder, call: Call, *, any_lengths: bool = False) -> list[str]:
    """Expand a MultiHeadAttention.

    With more or fewer new keys than queries, no schema says which keys a causal query sees. So a node that may have
    such lengths is left to whichever provider runs it, unless `any_lengths` asks for what the CPU provider computes.
    """
    query, key, value, bias, mask, scores_bias, past_key, past_value = call.inputs(8)
    heads, causal, scale, masked = call.options(*_OPTIONS)
    if not value:
        raise Declined("its keys and values are packed into one input")
    cached = call.rank(key) == 4  # as in cross attention after the first step, where they have their biases already
    if cached and past_key:
        raise Declined("it has a cache beside keys that are split into heads")
    width, value_width = call.width(query), call.width(value) * (heads if cached else 1)
    parts = b.several(3, "Split", bias, [width, width, value_width]) if bias else [""] * 3
    q, k, v = by_head(b, with_bias(b, query, parts[0]), heads, width), key, value
    if not cached:
        k = by_head(b, with_bias(b, key, parts[1]), heads, width)
        v = by_head(b, with_bias(b, value, parts[2]), heads, value_width)
    if past_key:
        k, v = b("Concat", past_key, k, axis=2), b("Concat", past_value, v, axis=2)
    biases = [scores_bias, _mask_bias(b, call, mask, masked, q, k)]
    if causal == 1 and call.shapes.same_rows(query, key):
        biases.append(_causal_bias(b, call, q, k))
    elif causal == 1 and any_lengths:
        biases.append(_causal_bias_for_any_lengths(b, call, q, k, past_key))
    elif causal == 1:
        raise Declined("it is causal over keys that may be of another length than its queries")
    return [merged(b, attend(b, call, q, k, v, scale or (width // heads) ** -0.5, biases), value_width), k, v]


def by_head(b: Builder, tokens: str, heads: int, width: int) -> str:
    return b("Transpose", b("Reshape", tokens, [0, 0, heads, width // heads]), perm=[0, 2, 1, 3])


def merged(b: Builder, heads: str, width: int) -> str:
    return b("Reshape", b("Transpose", heads, perm=[0, 2, 1, 3]), [0, 0, width])


def attend(
    b: Builder, call: Call, q: str, k: str, v: str, scale: float, biases: list[str], cap: float = 0, sinks: str = ""
) -> str:
    """Q is scaled before the product, which might otherwise leave fp16's range. `sinks` is [heads or 1, 1, 1]."""
    like = call.node.input[0]
    scores = b("MatMul", b("Mul", q, call.number(scale, like)), b("Transpose", k, perm=[0, 1, 3, 2]))
    if cap:
        scores = b("Mul", b("Tanh", b("Div", scores, call.number(cap, like))), call.number(cap, like))
    for bias in biases:
        scores = with_bias(b, scores, bias)
    if not sinks:
        return b("MatMul", b("Softmax", scores, axis=-1), v)
    column = b("Expand", sinks, b("Concat", b("Slice", b("Shape", q), [0], [3]), [1], axis=0))
    weights = b("Softmax", b("Concat", scores, column, axis=-1), axis=-1)
    return b("MatMul", b("Slice", weights, [0], [-1], [3]), v)


def hiding(b: Builder, call: Call, visible: str, masked: float = -np.inf) -> str:
    """Add the bias that is 0 where a key is visible."""
    return b("Where", visible, *(call.number(value, call.node.input[0]) for value in (0, masked)))


def _mask_bias(b: Builder, call: Call, mask: str, masked: float, q: str, k: str) -> str:
    if not mask:
        return ""
    if (axes := call.rank(mask)) not in (1, 2, 3):
        raise Declined(f"its mask has {axes} axes")
    keys = b("Range", 0, size_of(b, k, 2), 1)
    visible = _within_lengths(b, mask, keys, q) if axes == 1 else b("Greater", mask, np.int32(0))
    return hiding(b, call, b("Unsqueeze", visible, [1] if axes == 3 else [1, 2]), masked)


def _causal_bias(b: Builder, call: Call, q: str, k: str) -> str:
    """Add the bias for queries that belong to the last keys."""
    return _bias_up_to(b, call, b("Range", b("Sub", size_of(b, k, 2), size_of(b, q, 2)), size_of(b, k, 2), 1), k)


def _causal_bias_for_any_lengths(b: Builder, call: Call, q: str, k: str, past: str) -> str:
    """Add the CPU provider's bias: the queries start where the cache ends, but the last of them sees every key."""
    queries = b("Range", 0, size_of(b, q, 2), 1)
    positions = b("Add", queries, size_of(b, past, 2)) if past else queries
    is_last = b("Equal", b("Add", queries, 1), size_of(b, q, 2))
    return _bias_up_to(b, call, b("Where", is_last, size_of(b, k, 2), positions), k)


def _bias_up_to(b: Builder, call: Call, positions: str, k: str) -> str:
    """Add the bias that hides from each query the keys after its position."""
    keys = b("Range", 0, size_of(b, k, 2), 1)
    return hiding(b, call, b("LessOrEqual", b("Unsqueeze", keys, [0]), b("Unsqueeze", positions, [1])))


def _within_lengths(b: Builder, mask: str, keys: str, q: str) -> str:
    """The mask has each sequence's end. If it is twice as long as the batch, their starts follow."""
    mask, batch = b("Cast", mask, to=TensorProto.INT64), size_of(b, q, 0)
    has_starts = b("Cast", b("Equal", size_of(b, mask, 0), b("Mul", batch, 2)), to=TensorProto.INT64)
    sequences = b("Unsqueeze", b("Range", 0, batch, 1), [1])
    starts = b("Mul", b("Gather", mask, b("Add", sequences, b("Mul", batch, has_starts))), has_starts)
    return b("And", b("LessOrEqual", starts, keys), b("Less", keys, b("Gather", mask, sequences)))
