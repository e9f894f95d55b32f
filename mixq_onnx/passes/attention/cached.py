"""This pass gives ONNX Runtime's GroupQueryAttention nodes to our kernels."""

import math
from collections.abc import Iterator

from onnx import NodeProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.schemas import element_types
from mixq_onnx.ops.attention import LARGEST_HEAD
from mixq_onnx.ops.builder import MICROSOFT
from mixq_onnx.ops.cached_attention import PLAIN_CACHED, ROTARY_CACHED
from mixq_onnx.passes.attention.projections import Projections
from mixq_onnx.passes.base import Declined, Match
from mixq_onnx.passes.normalize.call import Call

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
    q, k, v, past_key, past_value, last, total, cos, sin = call.inputs(9)
    heads, kv_heads, scale, rotary, interleaved, causal, window, smooth, _ = call.options(
        num_heads=0, kv_num_heads=0, scale=0.0, do_rotary=0, rotary_interleaved=0,
        causal=1, local_window_size=-1, smooth_softmax=0, qk_norm_epsilon=0.0,
    )  # fmt: skip
    if causal != 1 or window != -1:
        raise Declined("it has a sliding window" if causal == 1 else "it is not causal")
    if smooth == 1:
        raise Declined("it has a smoothed softmax")
    outputs = call.node.output[:3]
    if len(outputs) < 3 or not all((past_key, past_value, *outputs)) or any(call.node.output[3:]):
        raise Declined("it doesn't take one cache and give the next")
    if call.dtype(q).itemsize != 2:
        raise Declined("it is not in fp16 or bf16")
    if k and not (call.shapes.same_rows(q, k) and call.shapes.same_rows(q, v)):
        raise Declined("its queries and its new keys may differ in number")
    size = call.width(q) // max(heads if k else heads + 2 * kv_heads, 1)
    turned = 2 * call.width(cos) if rotary == 1 else 0
    if size % _UNIT or turned % (2 * _UNIT) or not turned <= size <= LARGEST_HEAD:
        raise Declined(f"it has heads of {size} values, and turns {turned} of them")
    if not 0 <= scale < math.inf:
        raise Declined(f"its scale is {scale:g}")

    op, b = ROTARY_CACHED if turned else PLAIN_CACHED, editor.builder(key)
    qkv = (projections.before_split([q, k, v]) or b("Concat", q, k, v, axis=-1)) if k else q
    vector = last if call.shapes.rank(last) == 1 else b("Reshape", last, [-1])
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_size": size, "rotary_size": turned}
    settings = op.attributes({**sizes, "scale": scale or size**-0.5, "interleaved": interleaved == 1}, call.dtype(q))
    inputs = [qkv, total, past_key, past_value, vector, cos, sin][: len(op.inputs)]
    b.node(op.name, *inputs, name=call.node.name, outputs=outputs, **settings)
    return b.nodes
