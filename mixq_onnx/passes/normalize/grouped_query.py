"""This module reads a GroupQueryAttention or PagedAttention node, for its expansion and for our own attention."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from onnx import NodeProto

from mixq_onnx.ops.builder import MICROSOFT
from mixq_onnx.ops.cached_attention import OPERANDS, PAGED
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.normalize.call import Call

_ATTRIBUTES = (
    *("num_heads", "kv_num_heads", "scale", "local_window_size", "do_rotary", "rotary_interleaved", "softcap"),
    *("qk_norm_epsilon", "k_quant_type", "v_quant_type"),
)
_OF_PAGED = ("is_causal",)
_OF_GROUPED = (
    *("causal", "sliding_window_cache", "smooth_softmax"),
    *("q_norm_epsilon", "k_norm_epsilon", "kv_cache_bit_width"),
)


class HeadNorm(NamedTuple):
    gamma: str
    epsilon: float


def has_grouped_query(node: NodeProto) -> bool:
    """Return whether a node is one of the two ops."""
    return node.domain == MICROSOFT and node.op_type in OPERANDS


@dataclass(frozen=True, kw_only=True)
class GroupedQuery:
    """This holds all that such a node says. An input that is left out is ""."""

    query: str
    """It also holds the keys and values if those are left out."""
    key: str
    value: str
    past_key: str
    past_value: str
    last_positions: str
    """Each sequence's number of tokens after this step, less 1."""
    total_length: str
    offsets: str
    """This and the next three are PagedAttention's, in the place of the two before. See `ops/cached_attention.py`."""
    past_lengths: str
    page_table: str
    most_tokens: str
    rotary_tables: tuple[str, str] | None
    """The cosines and sines of RoPE, if the node applies it."""
    interleaved: bool
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    causal: bool
    window: int | None
    """How many keys a query sees at most, its own included."""
    softcap: float
    """0 if there is none."""
    slides_cache: bool
    """Whether the cache keeps only the latest keys, moving them to its start when it is full."""
    position_ids: str
    """Those for RoPE, in the place of the tokens' places in the cache."""
    real_tokens: str
    """How many of each sequence's new tokens are real. The others are padding after them."""
    sinks: str
    has_sinks: bool
    """Whether each softmax has one more score. That is 0 unless `sinks` gives it."""
    norms: tuple[HeadNorm, HeadNorm] | None
    """Those of Q and K, which come before RoPE."""
    cache_scales: tuple[str, str] | None
    """Those of K and V in an INT8 cache: one number, or one for each column of each head."""

    @classmethod
    def parse(cls, call: Call) -> Self:
        """Read a node, or decline it if it says anything that this class can't hold."""
        is_paged, roles = call.node.op_type == PAGED, OPERANDS[call.node.op_type]
        given = {role: "" for op in OPERANDS.values() for role in op}
        given |= zip(roles, call.inputs(len(roles)), strict=True)
        names = *_ATTRIBUTES, *(_OF_PAGED if is_paged else _OF_GROUPED)
        options: dict[str, Any] = dict(zip(names, call.options(*names), strict=True))
        heads, kv_heads, scale, window = (options[name] for name in _ATTRIBUTES[:4])
        causal, slides = options["is_causal" if is_paged else "causal"], options.get("sliding_window_cache") == 1
        if given["bias"] or given["slots"]:
            raise Declined("it has a bias" if given["bias"] else "it has a slot_mapping")
        if bool(given["query_gamma"]) != bool(given["key_gamma"]):
            raise Declined("only one of Q and K has a norm")
        if (slides and window < 1) or ((slides or given["real_tokens"]) and not (given["past_key"] and causal)):
            raise Declined("its sliding_window_cache or query_seqlens lacks a cache, a causal mask or a window")
        if min(heads, kv_heads) < 1 or heads % kv_heads:
            raise Declined(f"it has {heads} heads of queries and {kv_heads} of keys")
        if not 0 <= scale < math.inf:
            raise Declined(f"its scale is {scale:g}")
        if causal not in (0, 1) or (window != -1 and (window < 1 or not causal)):
            raise Declined(f"it has causal={causal} and local_window_size={window}")
        if options["do_rotary"] == 1 and not (given["cos"] and given["sin"]):
            raise Declined("it has no tables for RoPE")
        head_size = call.width(given["qkv"]) // (heads if given["keys"] else heads + 2 * kv_heads)
        same = "past_key past_value last_positions total_length offsets past_lengths page_table most_tokens"
        return cls(
            query=given["qkv"],
            key=given["keys"],
            value=given["values"],
            **{role: given[role] for role in (*same.split(), "position_ids", "real_tokens", "sinks")},
            rotary_tables=(given["cos"], given["sin"]) if options["do_rotary"] == 1 else None,
            interleaved=options["rotary_interleaved"] == 1,
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            scale=scale or max(head_size, 1) ** -0.5,
            causal=causal == 1,
            window=None if window == -1 else window,
            softcap=max(options["softcap"], 0),
            slides_cache=slides,
            has_sinks=bool(given["sinks"]) or options.get("smooth_softmax") == 1,
            norms=(_norm("query", given, options), _norm("key", given, options)) if given["query_gamma"] else None,
            cache_scales=_cache_scales(call, given, options),
        )


def _norm(part: str, given: dict[str, str], options: dict[str, Any]) -> HeadNorm:
    own = options.get(f"{part[0]}_norm_epsilon")
    return HeadNorm(given[f"{part}_gamma"], options["qk_norm_epsilon"] if own is None else own)


def _cache_scales(call: Call, given: dict[str, str], options: dict[str, Any]) -> tuple[str, str] | None:
    scales, kinds = (given["key_scale"], given["value_scale"]), {options["k_quant_type"], options["v_quant_type"]}
    if not any(scales) and kinds == {b"NONE"}:
        return None
    is_whole = (
        all(scales) and kinds <= {b"PER_TENSOR", b"PER_CHANNEL"} and options.get("kv_cache_bit_width", 0) in (0, 8)
    )
    if not (is_whole and given["past_key"] and call.dtype(given["past_key"]) == np.int8):
        raise Declined("its cache is quantized, but not to INT8 with a scale for both keys and values")
    return scales
