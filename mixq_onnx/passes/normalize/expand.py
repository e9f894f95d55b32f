"""This pass expands ONNX Runtime's ops, each for the purposes whose table lists it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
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
from mixq_onnx.ops.cached_attention import OPERANDS
from mixq_onnx.passes.base import Declined, Match, Outcome, run_passes
from mixq_onnx.passes.embeddings import dequantize_before_lookups
from mixq_onnx.passes.experts.spell import spell_float_experts
from mixq_onnx.passes.normalize import attention, decoding, simple
from mixq_onnx.passes.normalize.call import Call, Expansion
from mixq_onnx.passes.rule import NodeRule, key_of
from mixq_onnx.support.errors import MixQError

EXPANDED = "/expanded"
"""It ends the name of a layer that was inside such an op. Plans and statistics of version 1 know no such layer."""
_OPSET = 17  # for LayerNormalization

Expansions = Mapping[tuple[str, str], Expansion]
"""By domain and op type."""

_NO_PLUGIN = DOMAIN, "any MixQ op that is no TensorRT plugin"


def _lower(b: Builder, call: Call) -> list[str]:
    op = op_of(call.node.op_type)
    assert op
    return list(op.lower(b, call.node.input))


FOR_QUANTIZING: Expansions = {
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
_OVER_A_CACHE: Expansions = {
    **{(MICROSOFT, op_type): decoding.group_query_attention for op_type in OPERANDS},
    _NO_PLUGIN: _lower,
}
FOR_TENSORRT: Expansions = {
    **FOR_QUANTIZING,
    (MICROSOFT, "MultiHeadAttention"): partial(attention.multi_head_attention, any_lengths=True),
    ("", "SimplifiedLayerNormalization"): simple.rms_norm,
    (MICROSOFT, "RotaryEmbedding"): decoding.rotary_embedding,
    **_OVER_A_CACHE,
}


def expand(model: Model, expansions: Expansions) -> Outcome[Match]:
    """Expand every node of a prepared model that has an expansion."""
    if not any(_kind(node) in expansions for node in all_nodes(model.proto.graph)):
        return Outcome(model)
    return run_passes(model, raise_opset(model, _OPSET), [partial(expand_ops, expansions=expansions)])


def expand_ops(editor: Editor, expansions: Expansions) -> Iterator[Match]:
    # ONNX can't see through these ops. So one that needs a shape may have to wait for those before it.
    while True:
        matches = list(_ExpandOnce(editor, expansions))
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


def for_cpu(model: Model) -> Model:
    """Return a prepared model with its float experts spelled out, and any cached attention that a CPU may refuse.

    Gathered weights would be copied for every token, and the CPU provider's MoE lacks some activations.
    """
    model = spell_float_experts(model)
    if not any(map(decoding.lacks_cpu_kernel, all_nodes(model.proto.graph))):
        return model
    return expand(model, _OVER_A_CACHE).model


def with_dequantized_tables(model: Model) -> Model:
    """Return a model whose INT8 tables TensorRT can read, or the model itself if it has none."""
    changed = run_passes(model, model, [dequantize_before_lookups]).model
    if changed is not model:
        copy_for_each_scope(changed.proto.graph, lambda node: is_op(node, "DequantizeLinear"))
    return changed


def _kind(node: NodeProto) -> tuple[str, str]:
    """Return the key of a node's expansion."""
    return _NO_PLUGIN if (op := op_of(node.op_type)) and not op.is_plugin else (node.domain, node.op_type)


@dataclass
class _ExpandOnce(NodeRule[tuple[Builder, dict[str, str]]]):
    expansions: Expansions

    def find(self) -> list[NodeProto]:
        return [node for node in self.editor.nodes() if _kind(node) in self.expansions]

    def kind_of(self, node: NodeProto) -> str:
        return node.op_type

    def check(self, node: NodeProto) -> tuple[Builder, dict[str, str]]:
        """Return the standard nodes, and which of their values stands for each output that is needed."""
        b, flow = self.editor.builder(key_of(node)), self.editor.flow
        results = self.expansions[_kind(node)](b, Call(node, self.editor.shapes, self._types))
        pairs = zip_longest(node.output, results)
        outputs = {old: new for old, new in pairs if old and (flow.readers[old] or old in flow.graph_outputs)}
        if missing := [old for old, new in outputs.items() if not new]:
            raise Declined(f"its output '{missing[0]}' is used")
        return b, outputs

    def replace(self, node: NodeProto, checked: tuple[Builder, dict[str, str]]) -> str:
        """Give the new nodes the old one's outputs. The first product, which may be a layer, gets its name."""
        b, outputs = checked
        made = {name for each in b.nodes for name in each.output}
        b.bind({new if new in made else b("Identity", new): old for old, new in outputs.items()}, node)
        if product := next((each for each in b.nodes if each.op_type == "MatMul"), None):
            product.name = key_of(node) + EXPANDED
        self.editor.replace(node, b.nodes)
        return "standard ops"

    @cached_property
    def _types(self) -> Mapping[str, int]:
        return element_types(self.editor.model, self.editor.types)
