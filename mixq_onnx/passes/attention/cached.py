"""This pass gives ONNX Runtime's GroupQueryAttention and PagedAttention nodes to our kernels."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto

from mixq_onnx.graph.schemas import element_types
from mixq_onnx.graph.walk import attributes
from mixq_onnx.ops import CachedAttention
from mixq_onnx.ops.attention import LARGEST_HEAD
from mixq_onnx.ops.cached_attention import PARTS
from mixq_onnx.ops.heads import kernels_take
from mixq_onnx.passes.attention.rule import AttentionRule
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.normalize.call import Call
from mixq_onnx.passes.normalize.grouped_query import GroupedQuery, HeadNorm, has_grouped_query
from mixq_onnx.passes.norms import DEFAULT_EPSILON
from mixq_onnx.passes.patterns import View, node, value
from mixq_onnx.passes.rule import key_of

_INT8_UNIT = 16  # The kernels move so many bytes at a time.
_NORM = node(("SimplifiedLayerNormalization", "RMSNormalization"), node("Reshape", value("x"), ...), value("gamma"))
_NORM_OF_HEADS = node("Reshape", _NORM.named("norm"), ...)


class _Checked(NamedTuple):
    given: GroupedQuery
    rotary_size: int
    """The values of each head to which RoPE applies."""
    dtype: np.dtype
    scales: dict[str, np.ndarray]
    """Those of an INT8 cache, by their names among the op's inputs."""


class TakeGroupedQueries(AttentionRule[_Checked]):
    kind = "attention over a cache"

    def find(self) -> list[NodeProto]:
        return list(filter(has_grouped_query, self.editor.nodes()))

    def kind_of(self, node: NodeProto) -> str:
        return node.op_type

    def check(self, node: NodeProto) -> _Checked:
        call = Call(node, self.editor.shapes, self._types)
        given = self._with_norms(node, GroupedQuery.parse(call))
        q, k, v, size = given.query, given.key, given.value, given.head_size
        if not given.causal:
            raise Declined("it is not causal")
        outputs = node.output[:3]
        if len(outputs) < 3 or not all((given.past_key, given.past_value, *outputs)) or any(node.output[3:]):
            raise Declined("it doesn't take one cache and give the next")
        if call.dtype(q).itemsize != 2:
            raise Declined("it is not in fp16 or bf16", "quantize with --dtype fp16")
        if k and not (call.shapes.same_rows(q, k) and call.shapes.same_rows(q, v)):
            raise Declined("its queries and its new keys may differ in number")
        if given.position_ids and given.rotary_tables and call.rank(given.position_ids) != 2:
            raise Declined("its position ids are not [batch, tokens]")
        rotary_size = 2 * call.width(given.rotary_tables[0]) if given.rotary_tables else 0
        if not kernels_take(size, rotary_size) or size > LARGEST_HEAD or (given.cache_scales and size % _INT8_UNIT):
            raise Declined(f"it has heads of {size} values, and applies RoPE to {rotary_size} of them")
        named = zip(PARTS, given.cache_scales or (), strict=False)
        scales = {f"{part}_scale": self._scale(name, given) for part, name in named}
        return _Checked(given, rotary_size, call.dtype(q), scales)

    def replace(self, node: NodeProto, checked: _Checked) -> str:
        (given, rotary_size, dtype, scales), editor, key = checked, self.editor, key_of(node)
        op = CachedAttention(
            rotary=rotary_size > 0,
            paged=bool(given.page_table),
            positioned=bool(rotary_size and given.position_ids),
            normed=bool(given.norms),
            window="cache" if given.slides_cache else "mask" if given.window else None,
            capped=given.softcap > 0,
            sinks=given.has_sinks,
            chunked=bool(given.real_tokens),
            int8=bool(scales),
        )
        b, q, k, v, last = editor.builder(key), given.query, given.key, given.value, given.last_positions
        inputs: dict[str, Any] = vars(given) | scales
        inputs |= zip(("cos", "sin"), given.rotary_tables or (), strict=False)
        options = vars(given) | {"rotary_size": rotary_size}
        inputs["qkv"] = (self._projections.before_split([q, k, v]) or b("Concat", q, k, v, axis=-1)) if k else q
        inputs["last_positions"] = last if op.paged or editor.shapes.rank(last) == 1 else b("Reshape", last, [-1])
        inputs["most_tokens"] = given.most_tokens or np.zeros(2, np.int32)  # To ONNX Runtime too, 0 is unknown.
        inputs["sinks"] = given.sinks or np.zeros(given.heads, dtype)
        for part, norm in zip(("query", "key"), given.norms or (), strict=False):
            inputs[f"{part}_gamma"], options[f"{part}_epsilon"] = norm
        names = [x if isinstance(x := inputs[role], str) else editor.store(f"{key}.{role}", x) for role in op.inputs]
        b.node(op.name, *names, name=node.name, outputs=node.output[:3], **op.attributes(options, dtype))
        editor.replace(node, b.nodes)
        return op.name

    def _with_norms(self, node: NodeProto, given: GroupedQuery) -> GroupedQuery:
        """Take in the RMSNorms that the heads of Q and K get just before the node, if both get one."""
        view, shapes, inputs, norms = View(self.editor, node), self.editor.shapes, [], []
        for name in (given.query, given.key) if given.key and not given.norms else ():
            found = view.match(_NORM_OF_HEADS, name)
            if not found or not shapes.same(found["x"], name) or shapes.width(found["norm"]) != given.head_size:
                return given
            options = attributes(view.producer(found["norm"]))
            if options.get("axis", -1) != -1 or shapes[found["gamma"]].dims != (given.head_size,):
                return given
            inputs.append(found["x"])
            norms.append(HeadNorm(found["gamma"], options.get("epsilon", DEFAULT_EPSILON)))
        return replace(given, query=inputs[0], key=inputs[1], norms=(norms[0], norms[1])) if norms else given

    def _scale(self, name: str, given: GroupedQuery) -> np.ndarray:
        shape, constants = (given.kv_heads, 1, given.head_size), self.editor.constants
        if name not in constants or (scale := constants[name].read()).size not in (1, shape[0] * shape[2]):
            raise Declined("its cache's scales are not constants, with one number or one for each column")
        return np.resize(scale, shape)

    @cached_property
    def _types(self) -> Mapping[str, int]:
        return element_types(self.editor.model, self.editor.types)
