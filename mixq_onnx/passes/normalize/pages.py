"""This module spells PagedAttention's cache in standard ops. All sequences attend as one, under a mask."""

from typing import NamedTuple, Self

from onnx import TensorProto

from mixq_onnx.ops.builder import Builder
from mixq_onnx.passes.normalize.call import Call, size_of
from mixq_onnx.passes.normalize.grouped_query import GroupedQuery


class Pages(NamedTuple):
    """The keys are every row that the table names, one sequence after the other."""

    positions: str
    """[1,N]: those of the new tokens."""
    new_slots: str
    """[N,1]: their rows, counted through all pages."""
    slots: str
    """[keys]."""
    is_filled: str
    """[keys,1,1]."""
    visible: str
    """[N,keys]."""

    @classmethod
    def of(cls, b: Builder, op: GroupedQuery, tokens: str) -> Self:
        counts = op.offsets, op.past_lengths, op.page_table
        offsets, past, table = (b("Cast", x, to=TensorProto.INT64) for x in counts)
        starts, ends = b("Slice", offsets, [0], [-1]), b("Slice", offsets, [1], [2**31])
        rows = size_of(b, op.past_key, 1)
        room, token = b("Mul", size_of(b, table, 1), rows), b("Range", 0, tokens, 1)
        is_after = b("Cast", b("GreaterOrEqual", b("Unsqueeze", token, [1]), ends), to=TensorProto.INT64)
        sequence = b("ReduceSum", is_after, [1], keepdims=0)
        position = b("Add", token, b("Gather", b("Sub", past, starts), sequence))
        # A page that is missing, as -1 says, has no key that is visible.
        first_slots = b("Unsqueeze", b("Mul", b("Max", table, 0), rows), [2])
        slots = b("Reshape", b("Add", first_slots, b("Range", 0, rows, 1)), [-1])
        key, own_start = b("Range", 0, size_of(b, slots, 0), 1), b("Unsqueeze", b("Mul", sequence, room), [1])
        lengths = b("Gather", b("Add", past, b("Sub", ends, starts)), b("Div", key, room))
        own = b("Add", own_start, b("Unsqueeze", position, [1]))
        lowest = b("Max", own_start, b("Sub", own, op.window - 1)) if op.window else own_start
        is_filled = b("Less", b("Mod", key, room), lengths)
        in_sequence = b("And", is_filled, b("Less", key, b("Add", own_start, room)))
        visible = b("And", b("GreaterOrEqual", key, lowest), b("LessOrEqual", key, own) if op.causal else in_sequence)
        new_slots = b("Gather", slots, own)
        return cls(b("Unsqueeze", position, [0]), new_slots, slots, b("Unsqueeze", is_filled, [1, 2]), visible)

    def append(self, b: Builder, call: Call, op: GroupedQuery, past: str, new: str) -> tuple[str, str]:
        """Add new heads [1,Hkv,N,D] to a pool. Return every sequence's rows [1,Hkv,keys,D], and the next pool."""
        by_token = b("Transpose", b("Squeeze", new, [0]), perm=[1, 0, 2])
        rows = b("ScatterND", b("Reshape", past, [-1, op.kv_heads, op.head_size]), self.new_slots, by_token)
        seen = b("Where", self.is_filled, b("Gather", rows, self.slots), call.number(0, op.query))
        return b("Unsqueeze", b("Transpose", seen, perm=[1, 0, 2]), [0]), b("Reshape", rows, b("Shape", past))
