"""This pass expands ONNX Runtime's ops, each for the purposes whose table lists it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import zip_longest

from onnx import NodeProto

from mixq_onnx.graph.branches import copy_for_each_scope
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.opset import raise_opset
from mixq_onnx.graph.schemas import element_types
from mixq_onnx.graph.walk import all_nodes, assign, is_op
from mixq_onnx.ops import op_of
from mixq_onnx.ops.builder import DOMAIN, MICROSOFT, Builder
from mixq_onnx.passes.base import Declined, Match, Outcome, run_passes
from mixq_onnx.passes.embeddings import dequantize_before_lookups
from mixq_onnx.passes.normalize import attention, decoding, simple
from mixq_onnx.passes.normalize.call import Call, Rule
from mixq_onnx.support.errors import MixQError

EXPANDED = "/expanded"
"""It ends the name of a layer that was inside such an op. Plans and statistics of version 1 know no such layer."""
_OPSET = 17  # for LayerNormalization

Rules = Mapping[tuple[str, str], Rule]
"""By domain and op type."""

_NO_PLUGIN = DOMAIN, "any MixQ op that is no TensorRT plugin"


def _lower(b: Builder, call: Call) -> list[str]:
    op = op_of(call.node.op_type)
    assert op
    return list(op.lower(b, call.node.input))


FOR_QUANTIZING: Rules = {
    (MICROSOFT, "SkipLayerNormalization"): simple.skip_layer_norm,
    (MICROSOFT, "SkipSimplifiedLayerNormalization"): simple.skip_rms_norm,
    (MICROSOFT, "EmbedLayerNormalization"): simple.embed_layer_norm,
    (MICROSOFT, "Gelu"): simple.gelu,
    (MICROSOFT, "BiasGelu"): simple.gelu,
    (MICROSOFT, "FastGelu"): simple.gelu,
    (MICROSOFT, "QuickGelu"): simple.quick_gelu,
    (MICROSOFT, "MultiHeadAttention"): attention.multi_head_attention,
    (MICROSOFT, "Attention"): attention.attention,
    (MICROSOFT, "FusedMatMul"): simple.fused_matmul,
}
"""The ops that hide a layer, or that MixQ nodes can take in or replace once they are spelled out."""
FOR_TENSORRT: Rules = {
    **FOR_QUANTIZING,
    (MICROSOFT, "MultiHeadAttention"): partial(attention.multi_head_attention, any_lengths=True),
    ("", "SimplifiedLayerNormalization"): simple.rms_norm,
    (MICROSOFT, "RotaryEmbedding"): decoding.rotary_embedding,
    (MICROSOFT, "GroupQueryAttention"): decoding.group_query_attention,
    _NO_PLUGIN: _lower,
}


def expand(model: Model, rules: Rules) -> Outcome[Match]:
    """Expand every node of a prepared model that a rule can expand."""
    if not any(_kind(node) in rules for node in all_nodes(model.proto.graph)):
        return Outcome(model)
    return run_passes(model, raise_opset(model, _OPSET), [partial(expand_ops, rules=rules)])


def expand_ops(editor: Editor, rules: Rules) -> Iterator[Match]:
    # ONNX can't see through these ops. So a rule that needs a shape may have to wait for the nodes before its own.
    while True:
        matches = list(_expand_once(editor, rules))
        if not (expanded := [match for match in matches if match.op_type]):
            break
        yield from expanded
        editor.open(editor.settle())
    yield from matches
    if all(node.domain != MICROSOFT for node in editor.nodes()):
        imports = editor.model.proto.opset_import
        assign(imports, [entry for entry in imports if entry.domain != MICROSOFT])


def for_tensorrt(model: Model) -> Model:
    """Return a prepared model without ONNX Runtime's ops, or name all those that can't be written otherwise."""
    expanded, matches, _ = expand(model, FOR_TENSORRT)
    reasons = Counter((match.kind, match.reason) for match in matches if match.reason)
    others = (node for node in all_nodes(expanded.proto.graph) if (node.domain, node.op_type) not in FOR_TENSORRT)
    reasons.update((node.op_type, "it has no standard form here") for node in others if node.domain == MICROSOFT)
    if reasons:
        lines = [f"{count} {op_type}: {reason}" for (op_type, reason), count in reasons.items()]
        advice = "`mixq build --runtime onnxruntime` takes them as they are."
        raise MixQError("\n".join([f"{model.name} has ops of ONNX Runtime's that TensorRT lacks:", *lines, advice]))
    return with_dequantized_tables(expanded)


def with_dequantized_tables(model: Model) -> Model:
    """Return a model whose INT8 tables TensorRT can read, or the model itself if it has none."""
    changed = run_passes(model, model, [dequantize_before_lookups]).model
    if changed is not model:
        copy_for_each_scope(changed.proto.graph, lambda node: is_op(node, "DequantizeLinear"))
    return changed


def _kind(node: NodeProto) -> tuple[str, str]:
    """Return the key of a node's rule."""
    return _NO_PLUGIN if (op := op_of(node.op_type)) and not op.is_plugin else (node.domain, node.op_type)


def _expand_once(editor: Editor, rules: Rules) -> Iterator[Match]:
    if not (found := [node for node in editor.nodes() if _kind(node) in rules]):
        return
    call = Call(found[0], editor.shapes, element_types(editor.model, editor.types))
    needed = {*editor.flow.readers, *editor.flow.graph_outputs} - {""}
    for node in found:
        key = node.name or node.output[0]
        try:
            results = rules[_kind(node)](b := editor.builder(key), replace(call, node=node))
            outputs = {outer: inner for outer, inner in zip_longest(node.output, results) if outer in needed}
            if missing := [name for name, inner in outputs.items() if not inner]:
                raise Declined(f"its output '{missing[0]}' is used")
        except Declined as reason:
            yield Match(key, None, str(reason), kind=node.op_type)
        else:
            editor.replace(node, _fitted(b, node, key, outputs))
            yield Match(key, "standard ops", kind=node.op_type)


def _fitted(b: Builder, old: NodeProto, key: str, outputs: Mapping[str, str]) -> list[NodeProto]:
    """Return a rule's nodes with the old node's outputs. The first product, which may be a layer, gets its name."""
    made = {name for node in b.nodes for name in node.output}
    b.bind({inner if inner in made else b("Identity", inner): outer for outer, inner in outputs.items()}, old)
    if product := next((node for node in b.nodes if node.op_type == "MatMul"), None):
        product.name = key + EXPANDED
    return b.nodes
