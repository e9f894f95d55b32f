"""Expansions of RotaryEmbedding and of attention over a cache, for a runtime that lacks them. The ops are faster."""

from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
from onnx import NodeProto, TensorProto

from mixq_onnx.graph.walk import attributes
from mixq_onnx.ops import CachedAttention
from mixq_onnx.ops.builder import Builder
from mixq_onnx.ops.cached_attention import GROUPED, OPERANDS, PAGED, code_nodes
from mixq_onnx.ops.schema import SECOND_VERSION
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.normalize.attention import attend, by_head, hiding, merged
from mixq_onnx.passes.normalize.call import Call, size_of
from mixq_onnx.passes.normalize.grouped_query import GroupedQuery, has_grouped_query
from mixq_onnx.passes.normalize.pages import Pages
from mixq_onnx.passes.normalize.simple import normalized

_FIRST_SCALE = OPERANDS[GROUPED].index("key_scale")
_NEVER = 2**40  # a position that no query reaches


def rotary_embedding(b: Builder, call: Call) -> list[str]:
    x, position_ids, cos, sin = call.inputs(4)
    interleaved, heads, rotary_size, scale = call.options("interleaved", "num_heads", "rotary_embedding_dim", "scale")
    if scale != 1:
        raise Declined("it has a scale")
    flat, width, rotary_size = call.rank(x) == 3, call.width(x), rotary_size or 2 * call.width(cos)
    if rotary_size != 2 * call.width(cos):
        raise Declined("its tables are wider than the part of a head to which it applies RoPE")
    heads = heads or width // rotary_size
    split = by_head(b, x, heads, width) if flat else x
    if call.rank(position_ids) < 2:  # It is the first token's position.
        position_ids = b("Add", position_ids, b("Unsqueeze", b("Range", 0, size_of(b, split, 2), 1), [0]))
    y = _apply_rope(b, call, split, width // heads if flat else width, position_ids, (cos, sin), interleaved == 1)
    return [merged(b, y, width) if flat else y]


def group_query_attention(b: Builder, call: Call) -> list[str]:
    """Expand a GroupQueryAttention or a PagedAttention. The new keys go after each sequence's old ones.

    Every key of an INT8 cache is read as it is stored, also in the call that adds it.
    """
    op = GroupedQuery.parse(call)
    size = op.head_size
    widths = [count * size for count in (op.heads, op.kv_heads, op.kv_heads)]
    parts = [op.query, op.key, op.value] if op.key else b.several(3, "Split", op.query, widths, axis=-1)
    parts = [b("Unsqueeze", part, [0]) for part in parts] if op.page_table else parts
    q, k, v = (by_head(b, part, width // size, width) for part, width in zip(parts, widths, strict=True))

    if op.norms:
        q, k = (normalized(b, call, heads, *norm) for heads, norm in zip((q, k), op.norms, strict=True))
    step = (Pages if op.page_table else _Step).of(b, op, size_of(b, q, 2))
    if op.rotary_tables:
        positions = _given_positions(b, op, step.positions) if op.position_ids else step.positions
        q, k = (_apply_rope(b, call, part, size, positions, op.rotary_tables, op.interleaved) for part in (q, k))
    scales = [
        b("Reshape", b("Mul", b("Reshape", x, [-1]), np.ones(widths[1], np.float32)), [-1, 1, size])
        for x in op.cache_scales or ()
    ]
    if scales:  # From here on the caches hold codes, as floats.
        k, v = (call.cast_like(b, code_nodes(b, x, scale), op.query) for x, scale in zip((k, v), scales, strict=True))
        past_key, past_value = (call.cast_like(b, past, op.query) for past in (op.past_key, op.past_value))
        op = replace(op, past_key=past_key, past_value=past_value)
    if isinstance(step, Pages):
        pairs = (step.append(b, call, op, past, new) for past, new in ((op.past_key, k), (op.past_value, v)))
        (seen, present), visible = map(list, zip(*pairs, strict=True)), step.visible
    else:
        seen, visible, present = _through_cache(b, call, op, step, k, v)
    if scales:
        seen = [call.cast_like(b, b("Mul", b.fp32(x), scale), op.query) for x, scale in zip(seen, scales, strict=True)]
        present = [b("Cast", codes, to=TensorProto.INT8) for codes in present]

    shared = [head * op.kv_heads // op.heads for head in range(op.heads)]
    k, v = (b("Gather", cache, shared, axis=1) if op.kv_heads < op.heads else cache for cache in seen)
    sinks = b("Reshape", op.sinks or call.number(0, op.query), [-1, 1, 1]) if op.has_sinks else ""
    y = merged(b, attend(b, call, q, k, v, op.scale, [hiding(b, call, visible)], op.softcap, sinks), widths[0])
    return [b("Squeeze", y, [0]) if op.page_table else y, *present]


def lacks_cpu_kernel(node: NodeProto) -> bool:
    """Return whether a node is attention over a cache that the CPU provider may refuse, ONNX Runtime's own or ours.

    It has neither pages nor norms of heads. A sliding cache it takes only at its full size, and only in recent
    releases, as it does query_seqlens and an INT8 cache.
    """
    if op := CachedAttention.named(node.op_type):
        return op.version != SECOND_VERSION
    is_rare = node.op_type == PAGED or any(node.input[_FIRST_SCALE:]) or attributes(node).get("sliding_window_cache")
    return has_grouped_query(node) and bool(is_rare)


class _Step(NamedTuple):
    """This says where a call's new tokens lie in their sequences."""

    starts: str
    """[B,1]: the tokens that came before."""
    lengths: str
    """[B,1]: those, and the real new ones."""
    positions: str
    """[B,S]."""

    @classmethod
    def of(cls, b: Builder, op: GroupedQuery, tokens: str) -> Self:
        def column(counts: str) -> str:
            return b("Reshape", b("Cast", counts, to=TensorProto.INT64), [-1, 1])

        lengths = b("Add", column(op.last_positions), 1)
        # A first step starts at position 0 even where a sequence is shorter than the batch's longest.
        starts = b("Max", b("Sub", lengths, column(op.real_tokens) if op.real_tokens else tokens), 0)
        return cls(starts, lengths, b("Add", starts, b("Range", 0, tokens, 1)))


def _through_cache(
    b: Builder, call: Call, op: GroupedQuery, step: _Step, k: str, v: str
) -> tuple[list[str], str, list[str]]:
    """Return the keys and values that the queries meet, which of them each query sees, and the next caches."""
    if op.slides_cache:
        seen, keys, present = _through_sliding_cache(b, call, op, step, k, v)
    else:
        pairs = (op.past_key, k), (op.past_value, v)
        seen = present = [_appended(b, call, op, step, past, new) if past else new for past, new in pairs]
        keys = b("Range", 0, size_of(b, present[0], 2), 1)
    # A padded query looks from its sequence's last token, so that it sees some key even through a window.
    last = b("Max", b("Sub", step.lengths, 1), 0)
    queries = b("Unsqueeze", b("Min", step.positions, last) if op.causal else last, [1, 3])
    visible = b("LessOrEqual", keys, queries)
    if op.window:
        visible = b("And", visible, b("Greater", keys, b("Sub", queries, op.window)))
    return seen, visible, present


def _total_length(b: Builder, op: GroupedQuery) -> str:
    return b("Reshape", b("Cast", op.total_length, to=TensorProto.INT64), [1])


def _given_positions(b: Builder, op: GroupedQuery, places: str) -> str:
    """Return the node's position ids. In a first step it reads only the first of them, and counts on from there."""
    if op.real_tokens:
        return op.position_ids
    counted = b("Add", places, b("Gather", b("Reshape", op.position_ids, [-1]), 0))
    return b("Where", b("Equal", _total_length(b, op), size_of(b, places, 1)), counted, op.position_ids)


def _appended(b: Builder, call: Call, op: GroupedQuery, step: _Step, past: str, new: str) -> str:
    """Add the new rows to a cache, which grows unless it has room for them."""
    room = _with_rows(b, call, op, past, _total_length(b, op), step.starts)
    places = b("Expand", b("Unsqueeze", step.positions, [1, 3]), b("Shape", new))
    if op.real_tokens:
        new = _first_rows(b, call, op, new, b("Sub", step.lengths, step.starts))
    return b("ScatterElements", room, places, new, axis=2)


def _through_sliding_cache(
    b: Builder, call: Call, op: GroupedQuery, step: _Step, k: str, v: str
) -> tuple[list[str], str, list[str]]:
    """Return the old and the new keys and values together, their positions [B,1,1,keys], and the next caches.

    A cache holds the latest positions in order. When it is full, it drops all the rows that have left the window.
    """
    assert op.window
    capacity = b("Max", size_of(b, op.past_key, 2), op.window)
    at_once, rows = b("Sub", capacity, op.window - 1), b("Range", 0, capacity, 1)

    def first_kept(tokens: str) -> str:
        excess = b("Max", b("Sub", tokens, capacity), 0)
        return b("Mul", b("Div", b("Add", excess, b("Sub", at_once, 1)), at_once), at_once)

    first, next_first = first_kept(step.starts), first_kept(step.lengths)
    old, wanted, held = b("Add", first, rows), b("Add", next_first, rows), b("Sub", step.starts, first)
    old = b("Where", b("Less", old, step.starts), old, _NEVER)
    keys = b("Unsqueeze", b("Concat", old, step.positions, axis=1), [1, 2])
    is_old, among_new = b("Less", wanted, step.starts), b("Add", b("Sub", wanted, step.starts), capacity)
    sources = b("Where", is_old, b("Sub", wanted, first), b("Where", b("Less", wanted, step.lengths), among_new, 0))
    seen, present = [], []
    for past, new in ((op.past_key, k), (op.past_value, v)):
        seen.append(b("Concat", room := _with_rows(b, call, op, past, [op.window], held), new, axis=2))
        places = b("Expand", b("Unsqueeze", sources, [1, 3]), b("Shape", room))
        moved = b("GatherElements", seen[-1], places, axis=2)
        present.append(_first_rows(b, call, op, moved, b("Sub", step.lengths, next_first)))
    return seen, keys, present


def _with_rows(b: Builder, call: Call, op: GroupedQuery, past: str, least: str | list[int], used: str) -> str:
    """Return a cache with at least so many rows, of which only the first `used` [B,1] keep their values."""
    past = b("Reshape", past, [0, 0, 0, op.head_size])
    missing = b("Max", b("Sub", least, size_of(b, past, 2)), 0)
    return _first_rows(b, call, op, b("Pad", past, b("Concat", [0] * 6, missing, [0], axis=0)), used)


def _first_rows(b: Builder, call: Call, op: GroupedQuery, heads: str, count: str) -> str:
    """Set the rows after the first `count` [B,1] to 0. They may hold NaN, which a weight of 0 would let through."""
    is_kept = b("Unsqueeze", b("Less", b("Range", 0, size_of(b, heads, 2), 1), count), [1, 3])
    return b("Where", is_kept, heads, call.number(0, op.query))


def _apply_rope(
    b: Builder, call: Call, x: str, size: int, positions: str, tables: tuple[str, str], interleaved: bool
) -> str:
    """Apply RoPE to the heads `x`, by their tokens' positions. The tables may cover only a head's start."""
    half = call.width(tables[0])
    cos, sin = (b("Unsqueeze", b("Gather", table, positions), [1]) for table in tables)
    runs = [(0, 2 * half, 2), (1, 2 * half, 2)] if interleaved else [(0, half, 1), (half, 2 * half, 1)]
    first, second = (b("Slice", x, [start], [end], [3], [step]) for start, end, step in runs)
    pair = b("Sub", b("Mul", first, cos), b("Mul", second, sin)), b("Add", b("Mul", second, cos), b("Mul", first, sin))
    if interleaved:
        y = b("Reshape", b("Concat", *(b("Unsqueeze", part, [4]) for part in pair), axis=4), [0, 0, 0, 2 * half])
    else:
        y = b("Concat", *pair, axis=3)
    return y if 2 * half == size else b("Concat", y, b("Slice", x, [2 * half], [size], [3]), axis=3)
