"""The steps from a quantized export of a decoder to a graph with GenAI's interface."""

from collections.abc import Iterable
from functools import partial

from onnx import TensorProto, helper

from mixq_onnx.data.roles import Role, role_of
from mixq_onnx.graph.flow import Flow
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.walk import attributes, drop, is_op
from mixq_onnx.ops.builder import MICROSOFT
from mixq_onnx.passes.attention.options import AttentionOptions
from mixq_onnx.passes.base import Declined, Match, run_passes
from mixq_onnx.passes.ends.rope_tables import TakeRopeTables
from mixq_onnx.passes.generation.caches import UpdateCachesInPlace
from mixq_onnx.passes.generation.last_token import KeepLastToken
from mixq_onnx.passes.order import fuse_attention

LOGITS = "logits"


def for_generating(prepared: Model, most_tokens: int) -> Model:
    """Return a decoder whose caches are updated in place, and which gives only the last token's logits, or decline it.

    Its caller must pad on the right. An input of positions goes, unless the graph needs it for more than RoPE.
    """
    inputs = {role_of(value.name): value.name for value in prepared.inputs}
    if not inputs.keys() >= (needed := {Role.IDS, Role.MASK, Role.CACHE}) or inputs.keys() - needed - {Role.POSITIONS}:
        raise Declined("its inputs are not tokens, a mask, a cache and at most positions")
    if LOGITS not in (value.name for value in prepared.proto.graph.output):
        raise Declined(f"it has no output '{LOGITS}'")
    fused, blocks, _ = fuse_attention(prepared, AttentionOptions(fuse=True, right_padded=True))
    _require(blocks, "quantize without --fuse-attention" if any(x.reason == "already fused" for x in blocks) else None)
    nodes = [attributes(node) for node in fused.proto.graph.node if node.op_type.startswith("MixQAttention")]
    if len(nodes) != len(blocks) or not all(block.padding for block in blocks) or not all(x["causal"] for x in nodes):
        raise Declined("its attention's mask is more than causal with padding, as with a sliding window")
    if not nodes or any(node["dtype"] == TensorProto.FLOAT for node in nodes):
        raise Declined("it has no attention in 16 bits", "quantize with --dtype fp16")
    model = run_passes(fused, fused, [TakeRopeTables]).model.copy()
    if all(entry.domain != MICROSOFT for entry in model.proto.opset_import):
        model.proto.opset_import.append(helper.make_opsetid(MICROSOFT, 1))
    mask = inputs[Role.MASK]
    model, matches, _ = run_passes(model, model, [partial(UpdateCachesInPlace, mask=mask, most_tokens=most_tokens)])
    _require(matches)
    _settle_inputs(model, mask)
    keep_last = partial(KeepLastToken, ids=inputs[Role.IDS], mask=mask, logits=LOGITS)
    model, matches, _ = run_passes(model, model, [keep_last])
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
            if node.op_type != "GroupQueryAttention" and not reads_batch:
                raise Declined(f"a {node.op_type} outside attention reads its cache '{name}'")
    if len(readers[mask]) > 2:  # Those count the tokens and the room.
        raise Declined("nodes outside attention read its mask")
    drop(graph.input, {value.name for value in graph.input if not readers[value.name]})
    drop(graph.value_info, {value.name for value in (*graph.input, *graph.output)})
