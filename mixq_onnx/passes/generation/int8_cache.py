"""These passes give a decoder an INT8 cache, with a scale for each column of each head.

GroupQueryAttention and PagedAttention take such a cache themselves. An export whose cache grows by a Concat must keep
its interface, so its new keys and values are only rounded. Building it for GenAI then makes its cache INT8.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx import NodeProto, TensorProto, helper

from mixq_onnx.data.roles import Role, role_of
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.walk import drop
from mixq_onnx.ops.cached_attention import PARTS, code_nodes, in_order, int8_cache_attributes, operands_of
from mixq_onnx.passes.base import run_passes
from mixq_onnx.passes.normalize.grouped_query import has_grouped_query
from mixq_onnx.passes.patterns import View, node, value
from mixq_onnx.passes.rule import NodeRule, key_of

Scales = Mapping[str, np.ndarray]
"""These are [Hkv,1,D] in fp32, by the name of a cache's input."""

_SCALE = value("scale").where(lambda view, name: name in view.editor.constants)
_CODES = node("Clip", node("Round", node("Div", node("Cast", value("new")), _SCALE)), -128, 127)
_ROUNDED = node("Cast", node("Mul", _CODES, _SCALE))


def _cache_behind(editor: Editor, concat: NodeProto) -> str | None:
    """Return the input to whose rows a Concat adds new ones."""
    name = concat.input[0]
    while cast := editor.made_by(name, concat, "Cast", "Identity"):
        name = cast.input[0]
    return name if len(concat.input) == 2 and name not in editor.flow.producer and role_of(name) is Role.CACHE else None


@dataclass
class _QuantizeCaches(NodeRule[None]):
    scales: Scales

    kind = "cache"

    def find(self) -> Iterator[NodeProto]:
        yield from (each for each in self.editor.nodes("Concat") if _cache_behind(self.editor, each) in self.scales)
        yield from filter(has_grouped_query, self.editor.nodes())

    def check(self, found: NodeProto) -> None:
        """The scales were measured for these very nodes."""

    def replace(self, found: NodeProto, checked: None) -> str:
        (self._store_codes if has_grouped_query(found) else self._round)(found)
        return found.op_type

    def _round(self, concat: NodeProto) -> None:
        editor, new, b = self.editor, concat.input[1], self.editor.builder(key_of(concat))
        scale = self._stored(_cache_behind(editor, concat) or "")
        concat.input[1] = b("Cast", b("Mul", code_nodes(b, new, scale), scale), to=editor.element_type(new))
        editor.insert(concat, b.nodes)

    def _store_codes(self, attention: NodeProto) -> None:
        graph, given = self.editor.graph, operands_of(attention)
        given |= {f"{part}_scale": self._stored(given[f"past_{part}"]) for part in PARTS}
        attention.input[:], options = in_order(attention.op_type, given), int8_cache_attributes(attention.op_type)
        drop(attention.attribute, options.keys())
        attention.attribute.extend(helper.make_attribute(*option) for option in options.items())
        caches = {given["past_key"], given["past_value"], *attention.output[1:3]}
        for each in (*graph.input, *graph.output, *graph.value_info):
            if each.name in caches:
                each.type.tensor_type.elem_type = TensorProto.INT8

    def _stored(self, cache: str) -> str:
        return self.editor.store(f"{cache}.scale", self.scales[cache])


def quantize_caches(model: Model, scales: Scales) -> Model:
    """Give a decoder an INT8 cache, if there are any scales."""
    return run_passes(model, model, [partial(_QuantizeCaches, scales=scales)]).model if scales else model


def take_rounding(editor: Editor) -> Scales:
    """Take out the rounding that `quantize_caches` gave an export, and return its scales."""
    scales = {}
    for concat in editor.nodes("Concat"):
        cache = _cache_behind(editor, concat)
        if cache and (found := View(editor, concat).match(_ROUNDED, concat.input[1])):
            scales[cache] = editor.constants[found["scale"]].read()
            editor.reroute(concat.input[1], found["new"])
    return scales
