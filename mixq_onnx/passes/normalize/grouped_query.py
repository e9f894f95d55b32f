"""This module reads a GroupQueryAttention node, both for its expansion and for our own attention over a cache."""

import math
from dataclasses import dataclass
from typing import Self

from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.normalize.call import Call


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

    @classmethod
    def parse(cls, call: Call) -> Self:
        """Read a node, or decline it if it says anything that this class can't hold."""
        query, key, value, past_key, past_value, last, total, cos, sin = call.inputs(9)
        heads, kv_heads, scale, causal, window, rotary, interleaved, softcap, smooth, _ = call.options(
            "num_heads", "kv_num_heads", "scale", "causal", "local_window_size", "do_rotary", "rotary_interleaved",
            "softcap", "smooth_softmax",
            "qk_norm_epsilon",  # which only goes with inputs that are declined
        )  # fmt: skip
        if smooth == 1:
            raise Declined("it has a smoothed softmax")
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
        )
