"""The steps from a quantized decoder to the graph with which GenAI generates fastest."""

from collections.abc import Iterable
from functools import partial

from onnx import TensorProto, helper

from mixq_onnx.data.roles import Role, is_paged, role_of
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.flow import Flow
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.walk import attributes, drop, is_op
from mixq_onnx.ops import Attention
from mixq_onnx.ops.builder import MICROSOFT
from mixq_onnx.ops.cached_attention import GROUPED
from mixq_onnx.passes.attention.options import AttentionOptions
from mixq_onnx.passes.base import Declined, Match, Pass, run_passes
from mixq_onnx.passes.ends.rope_tables import TakeRopeTables
from mixq_onnx.passes.fusion.rejoin import BypassRejoins
from mixq_onnx.passes.generation.caches import UpdateCachesInPlace
from mixq_onnx.passes.generation.last_token import LOGITS, KeepLastToken, RestoreTokens
from mixq_onnx.passes.generation.long_rope import StackTables, take_switch
from mixq_onnx.passes.generation.steps import CountTokens, Tokens
from mixq_onnx.passes.order import fuse, fuse_attention


def is_decoder(model: Model) -> bool:
    """Return whether a model takes tokens, a mask, a cache and at most positions, and gives logits."""
    roles = {role_of(value.name) for value in model.inputs}
    return roles - {Role.POSITIONS} == {Role.IDS, Role.MASK, Role.CACHE} and _has_logits(model)


def from_export(prepared: Model, most_tokens: int) -> Model:
    """Return a decoder whose caches are updated in place, and which gives only the last token's logits, or decline it.

    Its caller must pad on the right. An input of positions goes, unless the graph needs it for more than RoPE.
    """
    model, tokens = with_grouped_queries(prepared, most_tokens), _tokens(prepared)
    caches = (value for value in model.inputs if role_of(value.name) is Role.CACHE)
    if any(cache.type.tensor_type.elem_type == TensorProto.FLOAT for cache in caches):
        raise Declined("it has no attention in 16 bits", "quantize with --dtype fp16")
    model = _applied(model, partial(KeepLastToken, tokens=tokens))
    model = run_passes(model, model, [BypassRejoins]).model  # Phi slices one projection into Q, K and V.
    _settle_inputs(model, tokens.mask.name)
    return model


def with_grouped_queries(prepared: Model, most_tokens: int) -> Model:
    """Return an exported decoder with GroupQueryAttention in the place of each block, or decline it."""
    tokens, editor = _tokens(prepared), Editor(prepared)
    switch, options = take_switch(editor), AttentionOptions(fuse=True, right_padded=True, reports_windows=True)
    fused, blocks, _ = fuse_attention(editor.settle(), options)
    _require(blocks, "quantize without --fuse-attention" if any(x.reason == "already fused" for x in blocks) else None)
    if not blocks or not all(block.padding for block in blocks):
        raise Declined("it has no attention whose mask is just causal, with padding and at most a window")
    nodes = [node for node in fused.proto.graph.node if Attention.named(node.op_type)]
    if len(nodes) != len(blocks):
        raise Declined("some of its attention lies inside control flow")
    model = run_passes(fused, fused, [TakeRopeTables]).model.copy()
    if all(entry.domain != MICROSOFT for entry in model.proto.opset_import):
        model.proto.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    windows = {node.output[0]: block.window for node, block in zip(nodes, blocks, strict=True)}
    return _applied(model, lambda each: UpdateCachesInPlace(each, tokens, most_tokens, windows, switch))


def from_builder(prepared: Model) -> Model:
    """Return a graph of GenAI's builder with no If, and with only the last token's logits, or decline it."""
    if is_paged(value.name for value in prepared.inputs) and _has_logits(prepared):
        is_pruned = any(role_of(value.name) is Role.LOGIT_ROWS for value in prepared.inputs)
        return prepared if is_pruned else _applied(prepared, partial(KeepLastToken, tokens=None))
    tokens, whole = _tokens(prepared), _applied(prepared, RestoreTokens)
    whole = whole if whole is prepared else fuse(whole).model  # The head can now take in its norm.
    return _applied(whole, *(partial(rule, tokens=tokens) for rule in (CountTokens, StackTables, KeepLastToken)))


def _has_logits(model: Model) -> bool:
    return LOGITS in (value.name for value in model.proto.graph.output)


def _tokens(model: Model) -> Tokens:
    if not is_decoder(model):
        raise Declined(f"it doesn't go from tokens, a mask, a cache and at most positions to an output '{LOGITS}'")
    inputs = {role_of(value.name): value for value in model.inputs}
    return Tokens(inputs[Role.IDS], inputs[Role.MASK])


def _applied(model: Model, *passes: Pass[Match]) -> Model:
    for each in passes:
        model, matches, _ = run_passes(model, model, [each])
        _require(matches)
    return model


def _require(matches: Iterable[Match], cure: str | None = None) -> None:
    for match in matches:
        if match.reason:
            raise Declined(f"the {match.kind} '{match.key}' stays as it is ({match.reason})", match.cure or cure)


def _settle_inputs(model: Model, mask: str) -> None:
    """Drop an unused input of positions, and decline a graph that still relies on the old meaning of the others.

    The length of a cache, and of the mask, is now its capacity.
    """
    graph = model.proto.graph
    readers = Flow(graph).readers
    for name in (value.name for value in graph.input if role_of(value.name) is Role.CACHE):
        for node in readers[name]:
            reads_batch = is_op(node, "Shape") and attributes(node).get("end") == 1
            if node.op_type != GROUPED and not reads_batch:
                raise Declined(f"a {node.op_type} outside attention reads its cache '{name}'")
    if len(readers[mask]) > 2:  # Those count the tokens and the room.
        raise Declined("nodes outside attention read its mask")
    drop(graph.input, {value.name for value in graph.input if not readers[value.name]})
    drop(graph.value_info, {value.name for value in (*graph.input, *graph.output)})
