"""This module finds the inputs that ONNX Runtime's attention ops, or ours, take as a cache or as its lengths.

Probes must keep those consistent with each other, and their names follow no convention.
"""

from dataclasses import dataclass, field
from typing import Self

from mixq_onnx.graph.flow import Flow
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.walk import RESHAPES, all_nodes, is_op
from mixq_onnx.ops.builder import MICROSOFT
from mixq_onnx.ops.cached_attention import CACHED_ATTENTION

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
    counts_tokens: bool = False
    """Whether a node knows padding only by each sequence's length, so that it must lie on the right."""

    @classmethod
    def of(cls, model: Model) -> Self:
        uses, flow = cls(), Flow(model.proto.graph)
        found = {"last_positions": uses.last_positions, "total_length": uses.total_lengths}
        found |= dict.fromkeys(_CACHE, uses.caches)
        for node in all_nodes(model.proto.graph):
            operands = _OPERANDS.get(node.op_type, {}) if node.domain == MICROSOFT else {}
            if node.op_type in CACHED_ATTENTION:
                operands = dict(enumerate(CACHED_ATTENTION[node.op_type].inputs))
            for position, name in enumerate(node.input):
                if name and (operand := operands.get(position)) in found:
                    found[operand].add(_origin(flow, name))
        uses.counts_tokens = bool(uses.last_positions)
        inputs = {value.name for value in model.inputs}
        for names in found.values():
            names &= inputs
        return uses


def _origin(flow: Flow, name: str) -> str:
    while (node := flow.producer.get(name)) and is_op(node, "Cast", "Identity", *RESHAPES):
        name = node.input[0]
    return name
