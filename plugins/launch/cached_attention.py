"""The cached attention ops as nodes.

A step of generating is one launch. Any other call appends to the cache, and then attends to it as the other
attention ops do. Either is done in the present tensors, to which a launch first copies the past ones if they differ.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mixq_onnx.plugins.launch.arguments import Argument, Field, Kind, fields, nested
from mixq_onnx.plugins.launch.attention import HopperAttention, PortableAttention, cache_fields
from mixq_onnx.plugins.launch.attention_node import MOST_ROWS, AttentionNode
from mixq_onnx.plugins.launch.attention_step import Step
from mixq_onnx.plugins.launch.cache_spec import CachedSize, CachedSpec, token_fields
from mixq_onnx.plugins.launch.compiler import HOPPER
from mixq_onnx.plugins.launch.description import Launch, Pointers
from mixq_onnx.plugins.launch.expressions import (
    MULTIPROCESSORS,
    Value,
    ceil_div,
    differ,
    maximum,
    minimum,
    round_up,
    where,
)
from mixq_onnx.plugins.launch.node import Node, Shapes, Tactic
from mixq_onnx.plugins.launch.source import Source

_THREADS, _BLOCKS_ON_AN_SM = 256, 8
_FEW_QUERIES = AttentionNode.row_bounds[0]
_PAGE_UNIT = 16  # The kernels look a page up once for so many rows.


class _Cache(NamedTuple):
    k: Value
    v: Value
    rows: Value
    """Those that a sequence has room for."""

    def within(self, at: Pointers) -> Pointers:
        return {**at, "k": self.k, "v": self.v}


class CachedAttentionNode(Node):
    spec: CachedSpec
    spec_type, tactic_types = CachedSpec, (*AttentionNode.tactic_types, Step)
    row_bounds = (1, *AttentionNode.row_bounds)

    @property
    def _attention(self) -> AttentionNode:
        return AttentionNode(self.spec.attention)

    def size(self, shapes: Shapes) -> CachedSize:
        length, angle_rows = shapes[self.op.inputs[1]][0], shapes["cos"][0] if self.op.rotary else 0
        if self.op.paged:
            (batch, columns), (pages, rows, *_) = shapes["page_table"], shapes["past_key"]
            return CachedSize(batch, shapes["qkv"][0], rows, columns * rows, length, angle_rows, pages, columns)
        (batch, tokens, _), past = shapes["qkv"], shapes["past_key"][2]
        rows = maximum(past, minimum(length, self.spec.window) if self.op.slides else length)
        return CachedSize(batch, tokens, past, rows, length, angle_rows)

    def named_sizes(self, size: CachedSize) -> Mapping[str, Value]:
        own = {"P": size.past, "R": size.past, "T": size.length, "pages": size.pages, "columns": size.columns}
        own |= {"positions": size.angle_rows, "angles": self.spec.rotary_size // 2}
        return {**self._attention.named_sizes(size.for_attention(size.rows)), **own}

    def excess(self, size: CachedSize) -> tuple[Value, str]:
        op, (too_many, _) = self.op, self._attention.excess(size.for_attention(size.rows + size.tokens))
        limit = f"a {self.spec.op_type} takes up to {MOST_ROWS:,} keys, and as many queries over all heads"
        if op.paged:
            has_no_page = (size.tokens > 0) * (minimum(size.rows, size.pages) < 1)
            is_uneven = size.past < round_up(size.past, _PAGE_UNIT)
            return (
                too_many + has_no_page + is_uneven,
                f"{limit}. It needs pages, each of a multiple of {_PAGE_UNIT} rows",
            )
        wrong = too_many + (size.tokens < 1) + (size.length < (1 if op.slides else size.tokens))
        if op.slides:
            return wrong + (size.past > self.spec.window), (
                f"{limit}. It needs a new token, a total_length from 1 up, and a cache no longer than its window"
            )
        wrong += 0 if op.chunked else size.length > size.past + size.tokens
        return wrong, (
            f"{limit}. It needs a new token, and a total_length that covers the new tokens "
            "and doesn't exceed those together with the past rows"
        )

    def value_bounds(self, size: CachedSize) -> dict[str, tuple[Value, str]]:
        room = size.room(self.spec), "that sequence is longer than the cache or the RoPE tables"
        if self.op.paged:
            return {"past_lengths": room, "page_table": (size.pages, "the cache has no such page")}
        return {"last_positions": room}

    def rows(self, size: CachedSize) -> Value:
        """These are a sequence's new tokens. With pages, a call that isn't known to be a step counts as a long one."""
        tokens = where(differ(size.length, 1), self.row_bounds[-1], 1) if self.op.paged else size.tokens
        return where(size.batch * size.tokens, tokens)

    def workspace_parts(self, size: CachedSize) -> dict[str, Value]:
        spec, longer = self.spec, self._longer_rows(size)
        queries = self._all_tokens(size) * spec.heads * spec.head_size * spec.item_bytes
        staged = size.batch * spec.kv_heads * longer * spec.row_bytes if self.op.slides else 0
        own = {"q": queries, "spans": 8 * size.batch, "staged_key": staged, "staged_value": staged}
        own |= {"parts": Step.workspace_bytes(spec, size)}
        return own | self._attention.workspace_parts(size.for_attention(longer))

    def candidates(self, rows: int, architecture: int, multiprocessors: int) -> Sequence[Tactic]:
        spec, op = self.spec, self.op
        if rows == 1 and (step := Step.default(spec, architecture == HOPPER)):
            return [step]
        if not (op.paged or op.int8):
            return self._attention.candidates(max(rows, _FEW_QUERIES), architecture, multiprocessors)
        is_few = rows <= _FEW_QUERIES and not op.paged
        if architecture != HOPPER or spec.item_bytes != 2 or is_few:
            return [PortableAttention.default(spec.attention, rows, is_few)]
        return [HopperAttention.gathering(spec.attention)]

    def launches_at(self, tactic: Tactic, size: CachedSize, at: Pointers) -> list[Launch]:
        spec = self.spec
        past = _Cache(at["past_key"], at["past_value"], size.rows if self.op.paged else size.past)
        present = _Cache(at["present_key"], at["present_value"], size.rows)
        if self.op.slides and not isinstance(tactic, Step):  # Queries still need the rows that the new ones push out.
            staged = _Cache(at["staged_key"], at["staged_value"], self._longer_rows(size))
            middle = self._append_and_attend(tactic, size, at, staged, skips_single=False)
            return [self._carry(size, at, past, staged), *middle, self._carry(size, at, staged, present, is_last=True)]
        copies = maximum(differ(present.k, past.k), differ(present.v, past.v))
        launches = [self._carry(size, at, past, present, copies)]
        at = {**at, "settled": where(copies, 0, at["settled"])}
        if isinstance(tactic, Step):
            return launches + tactic.launches(spec, size, present.within(at), MULTIPROCESSORS)
        # In a paged call with prompts, most sequences still have one token, for which a tile of queries would be idle.
        if step := self.op.paged and Step.default(spec, isinstance(tactic, HopperAttention)):
            launches += step.launches(spec, size, present.within(at), MULTIPROCESSORS)
        return launches + self._append_and_attend(tactic, size, at, present, skips_single=bool(step))

    def _all_tokens(self, size: CachedSize) -> Value:
        return size.tokens if self.op.paged else size.batch * size.tokens

    def _longer_rows(self, size: CachedSize) -> Value:
        """Return the rows of the cache that attention reads."""
        return size.rows + size.tokens if self.op.slides else size.rows

    def _append_and_attend(
        self, tactic: Tactic, size: CachedSize, at: Pointers, cache: _Cache, *, skips_single: bool
    ) -> list[Launch]:
        spec, at = self.spec, cache.within(at)
        argument = Argument(
            "Params",
            token_fields(spec, size, at),
            self._fields("cache", size, at, cache),
            fields(Kind.POINTER, q=at["q"], spans=at["spans"]),
            fields(Kind.INT, skips_single=skips_single),
        )
        threads = self._all_tokens(size) * spec.attention.packed_width // 8
        attend = tactic.launches(spec.attention, size.for_attention(cache.rows), at, MULTIPROCESSORS)
        return [self._launch("append", threads, argument), *attend]

    def _carry(
        self,
        size: CachedSize,
        at: Pointers,
        source: _Cache,
        target: _Cache,
        is_needed: Value = 1,
        *,
        is_last: bool = False,
    ) -> Launch:
        argument = Argument(
            "Copy",
            fields(Kind.INT, has_new_rows=is_last),
            token_fields(self.spec, size, at),
            self._fields("from", size, at, source),
            self._fields("to", size, at, target),
        )
        rows = size.pages * size.past if self.op.paged else size.batch * target.rows
        return self._launch("carry", is_needed * rows * (self.spec.kv_heads * self.spec.row_bytes // 16), argument)

    def _fields(self, member: str, size: CachedSize, at: Pointers, cache: _Cache) -> list[Field]:
        return nested(member, cache_fields(self.spec.attention, size.for_attention(cache.rows), cache.within(at)))

    def _launch(self, entry: str, threads: Value, argument: Argument) -> Launch:
        """Return a launch of attention_cache.cu that has work for about so many threads."""
        kernel = Source.of("attention_cache.cu", self.spec.token_defines, THREADS=_THREADS)
        grid = minimum(ceil_div(threads, _THREADS), _BLOCKS_ON_AN_SM * MULTIPROCESSORS), 1
        return Launch(kernel=kernel, entry=entry, grid=grid, threads=_THREADS, argument=argument)
