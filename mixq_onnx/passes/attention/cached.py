"""This pass gives ONNX Runtime's GroupQueryAttention nodes to our kernels."""

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from mixq_onnx.graph.schemas import element_types
from mixq_onnx.ops import CachedAttention
from mixq_onnx.ops.attention import LARGEST_HEAD
from mixq_onnx.ops.builder import MICROSOFT
from mixq_onnx.passes.attention.rule import AttentionRule
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.normalize.call import Call
from mixq_onnx.passes.normalize.grouped_query import GroupedQuery
from mixq_onnx.passes.rule import key_of

_UNIT = 8  # The kernels move so many values at a time.


class _Checked(NamedTuple):
    given: GroupedQuery
    rotary_size: int
    """The values of each head to which RoPE applies."""
    dtype: np.dtype


class TakeGroupedQueries(AttentionRule[_Checked]):
    kind = "GroupQueryAttention"

    def find(self) -> list[NodeProto]:
        return [node for node in self.editor.nodes() if (node.domain, node.op_type) == (MICROSOFT, self.kind)]

    def check(self, node: NodeProto) -> _Checked:
        call = Call(node, self.editor.shapes, self._types)
        given = GroupedQuery.parse(call)
        q, k, v, size = given.query, given.key, given.value, given.head_size
        if given.window or not given.causal:
            raise Declined("it has a sliding window" if given.causal else "it is not causal")
        if given.softcap:
            raise Declined("its attribute softcap is not supported")
        further: dict[str, object] = {"sinks": given.has_sinks, "norms on its heads": given.norms}
        further |= {"position ids": given.position_ids, "query_seqlens": given.real_tokens}
        if found := [name for name, is_given in further.items() if is_given]:
            raise Declined(f"it has {found[0]}")
        outputs = node.output[:3]
        if len(outputs) < 3 or not all((given.past_key, given.past_value, *outputs)) or any(node.output[3:]):
            raise Declined("it doesn't take one cache and give the next")
        if call.dtype(q).itemsize != 2:
            raise Declined("it is not in fp16 or bf16", "quantize with --dtype fp16")
        if k and not (call.shapes.same_rows(q, k) and call.shapes.same_rows(q, v)):
            raise Declined("its queries and its new keys may differ in number")
        rotary_size = 2 * call.width(given.rotary_tables[0]) if given.rotary_tables else 0
        if size % _UNIT or rotary_size % (2 * _UNIT) or not rotary_size <= size <= LARGEST_HEAD:
            raise Declined(f"it has heads of {size} values, and applies RoPE to {rotary_size} of them")
        return _Checked(given, rotary_size, call.dtype(q))

    def replace(self, node: NodeProto, checked: _Checked) -> str:
        given, rotary_size, dtype = checked
        q, k, v, last = given.query, given.key, given.value, given.last_positions
        op, b = CachedAttention(rotary=rotary_size > 0), self.editor.builder(key_of(node))
        qkv = (self._projections.before_split([q, k, v]) or b("Concat", q, k, v, axis=-1)) if k else q
        vector = last if self.editor.shapes.rank(last) == 1 else b("Reshape", last, [-1])
        sizes = {"heads": given.heads, "kv_heads": given.kv_heads, "head_size": given.head_size}
        options = {**sizes, "rotary_size": rotary_size, "scale": given.scale, "interleaved": given.interleaved}
        inputs = [qkv, given.total_length, given.past_key, given.past_value, vector, *(given.rotary_tables or ())]
        b.node(op.name, *inputs, name=node.name, outputs=node.output[:3], **op.attributes(options, dtype))
        self.editor.replace(node, b.nodes)
        return op.name

    @cached_property
    def _types(self) -> Mapping[str, int]:
        return element_types(self.editor.model, self.editor.types)
