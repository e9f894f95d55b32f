"""This module reads a GroupQueryAttention node, both for its expansion and for our own attention over a cache."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.normalize.call import Call


class HeadNorm(NamedTuple):
    gamma: str
    epsilon: float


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

    @classmethod
    def parse(cls, call: Call) -> Self:
        """Read a node, or decline it if it says anything that this class can't hold."""
        query, key, value, past_key, past_value, last, total, cos, sin, *later = call.inputs(17)
        position_ids, bias, sinks, key_scale, value_scale, q_gamma, k_gamma, real_tokens = later
        heads, kv_heads, scale, causal, window, slides, rotary, interleaved, softcap, smooth, *epsilons = call.options(
            "num_heads", "kv_num_heads", "scale", "causal", "local_window_size", "sliding_window_cache", "do_rotary",
            "rotary_interleaved", "softcap", "smooth_softmax", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon",
        )  # fmt: skip
        if bias or key_scale or value_scale:
            raise Declined("it has a bias" if bias else "its cache is quantized")
        if bool(q_gamma) != bool(k_gamma):
            raise Declined("only one of Q and K has a norm")
        if (slides and window < 1) or ((slides or real_tokens) and not (past_key and causal)):
            raise Declined("its sliding_window_cache or query_seqlens lacks a cache, a causal mask or a window")
        q_epsilon, k_epsilon = (epsilons[0] if own is None else own for own in epsilons[1:])
        if min(heads, kv_heads) < 1 or heads % kv_heads:
            raise Declined(f"it has {heads} heads of queries and {kv_heads} of keys")
        if not 0 <= scale < math.inf:
            raise Declined(f"its scale is {scale:g}")
        if causal not in (0, 1) or (window != -1 and (window < 1 or not causal)):
            raise Declined(f"it has causal={causal} and local_window_size={window}")
        if rotary == 1 and not (cos and sin):
            raise Declined("it has no tables for RoPE")
        head_size = call.width(query) // (heads if key else heads + 2 * kv_heads)
        return cls(
            query=query,
            key=key,
            value=value,
            past_key=past_key,
            past_value=past_value,
            last_positions=last,
            total_length=total,
            rotary_tables=(cos, sin) if rotary == 1 else None,
            interleaved=interleaved == 1,
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            scale=scale or max(head_size, 1) ** -0.5,
            causal=causal == 1,
            window=None if window == -1 else window,
            softcap=max(softcap, 0),
            slides_cache=slides == 1,
            position_ids=position_ids,
            real_tokens=real_tokens,
            sinks=sinks,
            has_sinks=bool(sinks) or smooth == 1,
            norms=(HeadNorm(q_gamma, q_epsilon), HeadNorm(k_gamma, k_epsilon)) if q_gamma else None,
        )
