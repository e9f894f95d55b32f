"""These functions expand RotaryEmbedding and GroupQueryAttention. Only TensorRT needs that: the ops are faster."""

from onnx import TensorProto

from mixq_onnx.ops.builder import Builder
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.normalize.attention import attend, by_head, hiding, merged
from mixq_onnx.passes.normalize.call import Call, size_of
from mixq_onnx.passes.normalize.grouped_query import GroupedQuery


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
    """The new keys go after each sequence's old ones, into a cache that grows unless it has room for them."""
    op = GroupedQuery.parse(call)
    size = op.head_size
    widths = [count * size for count in (op.heads, op.kv_heads, op.kv_heads)]
    parts = [op.query, op.key, op.value] if op.key else b.several(3, "Split", op.query, widths, axis=-1)
    q, k, v = (by_head(b, part, width // size, width) for part, width in zip(parts, widths, strict=True))

    tokens = size_of(b, q, 2)
    lengths = b("Add", b("Reshape", b("Cast", op.last_positions, to=TensorProto.INT64), [-1, 1]), 1)  # [B,1]
    # A first step starts at position 0 even where a sequence is shorter than the batch's longest.
    starts = b("Max", b("Sub", lengths, tokens), 0)
    positions = b("Add", starts, b("Range", 0, tokens, 1))  # [B,S]
    if op.rotary_tables:
        q, k = (_apply_rope(b, call, part, size, positions, op.rotary_tables, op.interleaved) for part in (q, k))
    present = [k, v]
    if op.past_key:
        pairs = (op.past_key, k), (op.past_value, v)
        present = [_appended(b, call, op, past, new, starts, positions) for past, new in pairs]

    # A padded query looks from its sequence's last token, so that it sees some key even through a window.
    keys, last = b("Range", 0, size_of(b, present[0], 2), 1), b("Sub", lengths, 1)
    queries = b("Unsqueeze", b("Min", positions, last) if op.causal else last, [1, 3])
    visible = b("LessOrEqual", keys, queries)
    if op.window:
        visible = b("And", visible, b("Greater", keys, b("Sub", queries, op.window)))
    shared = [head * op.kv_heads // op.heads for head in range(op.heads)]
    k, v = (b("Gather", cache, shared, axis=1) if op.kv_heads < op.heads else cache for cache in present)
    y = attend(b, call, q, k, v, op.scale, [hiding(b, call, visible)], op.softcap)
    return [merged(b, y, widths[0]), *present]


def _appended(b: Builder, call: Call, op: GroupedQuery, past: str, new: str, starts: str, positions: str) -> str:
    """Add the new rows to a cache. Unused rows become 0: they may hold NaN, which a weight of 0 would let through."""
    past = b("Reshape", past, [0, 0, 0, op.head_size])
    total = b("Reshape", b("Cast", op.total_length, to=TensorProto.INT64), [1])
    missing = b("Max", b("Sub", total, size_of(b, past, 2)), 0)
    room = b("Pad", past, b("Concat", [0] * 6, missing, [0], axis=0))
    used = b("Unsqueeze", b("Less", b("Range", 0, size_of(b, room, 2), 1), starts), [1, 3])
    places = b("Expand", b("Unsqueeze", positions, [1, 3]), b("Shape", new))
    return b("ScatterElements", b("Where", used, room, call.number(0, op.query)), places, new, axis=2)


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
