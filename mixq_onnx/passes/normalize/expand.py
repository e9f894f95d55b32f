"""Which of ONNX Runtime's ops are expanded for which purpose, and the pass that does it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from onnx import NodeProto

from mixq_onnx.graph.editor import splice
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.opset import raise_opset
from mixq_onnx.graph.schemas import element_types
from mixq_onnx.graph.shapes.prover import Shapes
from mixq_onnx.graph.surgery import pruned
from mixq_onnx.graph.types import value_types
from mixq_onnx.graph.walk import Names, all_graphs, all_nodes, assign, opset_of
from mixq_onnx.ops import DOMAIN
from mixq_onnx.ops.body import Body
from mixq_onnx.passes.linear.replace import define_ops
from mixq_onnx.passes.normalize import attention, decoding, simple
from mixq_onnx.passes.normalize.call import Call, NoStandardFormError, Rule
from mixq_onnx.support.errors import MixQError

MICROSOFT = "com.microsoft"
EXPANDED = "/expanded"
"""It ends the name of a layer that was inside such an op. Plans and statistics of version 1 know no such layer."""
_OPSET = 17  # for LayerNormalization

Rules = Mapping[tuple[str, str], Rule]
"""By domain and op type."""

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
    ("", "SimplifiedLayerNormalization"): simple.rms_norm,
    (MICROSOFT, "RotaryEmbedding"): decoding.rotary_embedding,
    (MICROSOFT, "GroupQueryAttention"): decoding.group_query_attention,
}

Declined = dict[str, tuple[str, str]]
"""By a node's name, its op type and why it was left."""


def expand(model: Model, rules: Rules) -> tuple[Model, Declined]:
    """Return a prepared model with every node expanded that a rule can expand."""
    if not any((node.domain, node.op_type) in rules for node in all_nodes(model.proto.graph)):
        return model, {}
    expanded, declined, changed = raise_opset(model, _OPSET).copy(), Declined(), False
    if any(function.domain == DOMAIN for function in expanded.proto.functions):
        define_ops(expanded.proto)
    # ONNX can't see through these ops. So a rule that needs a shape may have to wait for the nodes before its own.
    while replacements := dict(_replacements(expanded, rules, declined := {})):
        splice(expanded.proto.graph, lambda node: replacements.get(tuple(node.output), [node]))
        changed = True
    if not changed:
        return model, declined
    expanded = pruned(expanded)
    if all(node.domain != MICROSOFT for node in all_nodes(expanded.proto.graph)):
        assign(expanded.proto.opset_import, [each for each in expanded.proto.opset_import if each.domain != MICROSOFT])
    return expanded, declined


def normalized(model: Model) -> Model:
    """Return a prepared model in the form in which its layers are looked for."""
    return expand(pruned(model), FOR_QUANTIZING)[0]


def for_tensorrt(model: Model) -> Model:
    """Return a prepared model without ONNX Runtime's ops, or name all those that can't be written otherwise."""
    expanded, declined = expand(model, FOR_TENSORRT)
    reasons = Counter(declined.values())
    others = (node for node in all_nodes(expanded.proto.graph) if (node.domain, node.op_type) not in FOR_TENSORRT)
    reasons.update((node.op_type, "it has no standard form here") for node in others if node.domain == MICROSOFT)
    if reasons:
        lines = [f"{count} {op_type}: {reason}" for (op_type, reason), count in reasons.items()]
        advice = "`mixq build --runtime onnxruntime` takes them as they are."
        raise MixQError("\n".join([f"{model.name} has ops of ONNX Runtime's that TensorRT lacks:", *lines, advice]))
    return expanded


def _replacements(model: Model, rules: Rules, declined: Declined) -> Iterator[tuple[tuple[str, ...], list[NodeProto]]]:
    graph = model.proto.graph
    if not (found := [node for node in all_nodes(graph) if (node.domain, node.op_type) in rules]):
        return
    call, names = Call(found[0], Shapes(model, value_types(model)), element_types(model)), Names.of(graph)
    needed = {name for node in all_nodes(graph) for name in node.input}
    needed = (needed | {value.name for scope in all_graphs(graph) for value in scope.output}) - {""}
    for node in found:
        key, b = node.name or node.output[0], Body(opset_of(model.proto))
        try:
            outputs = dict(
                zip(node.output, rules[node.domain, node.op_type](b, replace(call, node=node)), strict=False)
            )
            if missing := [name for name in node.output if name in needed and not outputs.get(name)]:
                raise NoStandardFormError(f"its output '{missing[0]}' is used")
        except NoStandardFormError as reason:
            declined[key] = node.op_type, str(reason)
        else:
            wanted = {outer: inner for outer, inner in outputs.items() if outer in needed}
            yield tuple(node.output), _placed(b, key, wanted, names)


def _placed(b: Body, key: str, outputs: Mapping[str, str], names: Names) -> list[NodeProto]:
    """Return a rule's nodes under fresh names. The first product, which may be a layer, is named after the old node."""
    nodes = b.nodes
    renamed = {name: names.fresh(f"{key}/{name}") for node in nodes for name in node.output}
    passed_on = [
        NodeProto(op_type="Identity", input=[inner], output=[outer])
        for outer, inner in outputs.items()
        if inner not in renamed
    ]
    renamed |= {inner: outer for outer, inner in outputs.items() if inner in renamed}
    for node in nodes:
        node.input[:], node.output[:] = (
            [renamed.get(name, name) for name in side] for side in (node.input, node.output)
        )
    if product := next((node for node in nodes if node.op_type == "MatMul"), None):
        product.name = key + EXPANDED
    return nodes + passed_on
