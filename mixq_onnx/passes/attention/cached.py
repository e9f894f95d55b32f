"""This pass gives ONNX Runtime's GroupQueryAttention nodes to our kernels."""

from collections.abc import Iterator

from onnx import NodeProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.schemas import element_types
from mixq_onnx.ops import CachedAttention
from mixq_onnx.ops.attention import LARGEST_HEAD
from mixq_onnx.ops.builder import MICROSOFT
from mixq_onnx.passes.attention.projections import Projections
from mixq_onnx.passes.base import Declined, Match
from mixq_onnx.passes.normalize.call import Call
from mixq_onnx.passes.normalize.grouped_query import GroupedQuery

_KIND = "GroupQueryAttention"
_UNIT = 8  # The kernels move so many values at a time.


def take_grouped_queries(editor: Editor) -> Iterator[Match]:
    if not (found := [node for node in editor.nodes() if (node.domain, node.op_type) == (MICROSOFT, _KIND)]):
        return
    types, projections = element_types(editor.model, editor.types), Projections(editor)
    for node in found:
        key = node.name or node.output[0]
        try:
            new = _nodes_for(editor, Call(node, editor.shapes, types), key, projections)
        except Declined as reason:
            yield Match(key, None, str(reason), kind=_KIND)
        else:
            editor.replace(node, new)
            yield Match(key, new[-1].op_type, kind=_KIND)


def _nodes_for(editor: Editor, call: Call, key: str, projections: Projections) -> list[NodeProto]:
    given = GroupedQuery.parse(call)
    q, k, v, last, size = given.query, given.key, given.value, given.last_positions, given.head_size
    if given.window or not given.causal:
        raise Declined("it has a sliding window" if given.causal else "it is not causal")
    if given.softcap:
        raise Declined("its attribute softcap is not supported")
    outputs = call.node.output[:3]
    if len(outputs) < 3 or not all((given.past_key, given.past_value, *outputs)) or any(call.node.output[3:]):
        raise Declined("it doesn't take one cache and give the next")
    if call.dtype(q).itemsize != 2:
        raise Declined("it is not in fp16 or bf16")
    if k and not (call.shapes.same_rows(q, k) and call.shapes.same_rows(q, v)):
        raise Declined("its queries and its new keys may differ in number")
    turned = 2 * call.width(given.rotary_tables[0]) if given.rotary_tables else 0
    if size % _UNIT or turned % (2 * _UNIT) or not turned <= size <= LARGEST_HEAD:
        raise Declined(f"it has heads of {size} values, and turns {turned} of them")

    op, b = CachedAttention(rotary=turned > 0), editor.builder(key)
    qkv = (projections.before_split([q, k, v]) or b("Concat", q, k, v, axis=-1)) if k else q
    vector = last if call.shapes.rank(last) == 1 else b("Reshape", last, [-1])
    sizes = {"heads": given.heads, "kv_heads": given.kv_heads, "head_size": size, "rotary_size": turned}
    settings = op.attributes({**sizes, "scale": given.scale, "interleaved": given.interleaved}, call.dtype(q))
    inputs = [qkv, given.total_length, given.past_key, given.past_value, vector, *(given.rotary_tables or ())]
    b.node(op.name, *inputs, name=call.node.name, outputs=outputs, **settings)
    return b.nodes
