"""This module finds the inputs that ONNX Runtime's attention ops, or ours, take as a cache or as its lengths.

Probes must keep those consistent with each other, and their names follow no convention.
"""

from dataclasses import dataclass, field
from typing import Self

from onnx import NodeProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.flow import Flow
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.types import declared_dims
from mixq_onnx.graph.walk import RESHAPES, all_nodes, attributes, is_op
from mixq_onnx.ops import op_of
from mixq_onnx.ops.builder import MICROSOFT

_CACHE = "past_key", "past_value"
_OPERANDS = {
    "GroupQueryAttention": dict(enumerate((*_CACHE, "last_positions", "total_length"), 3)),
    "MultiHeadAttention": dict(enumerate(_CACHE, 6)),
    "Attention": {4: "past_key"},
}


@dataclass
class InputUses:
    caches: set[str] = field(default_factory=set)
    last_positions: set[str] = field(default_factory=set)
    total_lengths: set[str] = field(default_factory=set)
    head_sizes: dict[str, int] = field(default_factory=dict)
    """For each cache that leaves its last axis free, as GenAI's builder does, the size that its reader needs."""
    counts_tokens: bool = False
    """Whether a node knows padding only by each sequence's length, so that it must lie on the right."""

    @classmethod
    def of(cls, model: Model) -> Self:
        uses, editor = cls(), Editor(model)
        free = {value.name for value in model.inputs if not isinstance((0, *declared_dims(value.type))[-1], int)}
        found = {"last_positions": uses.last_positions, "total_length": uses.total_lengths}
        found |= dict.fromkeys(_CACHE, uses.caches)
        for node in all_nodes(model.proto.graph):
            operands = _OPERANDS.get(node.op_type, {}) if node.domain == MICROSOFT else {}
            if op := op_of(node.op_type):
                operands = dict(enumerate(op.inputs))
            for position, name in enumerate(node.input):
                if name and (operand := operands.get(position)) in found:
                    found[operand].add(name := _origin(editor.flow, name))
                    if operand in _CACHE and name in free and (size := _head_size(editor, node)):
                        uses.head_sizes[name] = size
        uses.counts_tokens = bool(uses.last_positions)
        inputs = {value.name for value in model.inputs}
        for names in found.values():
            names &= inputs
        return uses


def _head_size(editor: Editor, node: NodeProto) -> int | None:
    options, width = attributes(node), editor.shapes.width(node.output[0]) or editor.shapes.width(node.input[0])
    return options.get("head_size") or (width and width // max(options.get("num_heads", 1), 1))


def _origin(flow: Flow, name: str) -> str:
    while (node := flow.producer.get(name)) and is_op(node, "Cast", "Identity", *RESHAPES):
        name = node.input[0]
    return name
