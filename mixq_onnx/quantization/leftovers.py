"""This module finds the weights that a quantized model still holds in float, and says why each is there."""

from collections import Counter
from collections.abc import Sequence

from onnx import NodeProto

from mixq_onnx.graph.constants import Constants
from mixq_onnx.graph.model import Model, byte_size, dtype_of
from mixq_onnx.graph.walk import all_nodes
from mixq_onnx.ops.builder import is_mixq
from mixq_onnx.passes.linear.layer import Skipped

_KINDS = {
    "Gather": "embedding tables",
    "MoE": "mixture-of-experts nodes",
    "Conv": "convolutions",
    "RotaryEmbedding": "rotary tables",
    "GroupQueryAttention": "rotary tables",
    "PagedAttention": "rotary tables",
}


def float_bytes(model: Model, skipped: Sequence[Skipped]) -> dict[str, int]:
    """Return the bytes of float tensors outside the MixQ nodes by their cause, the largest first."""
    reasons, constants = {entry.key: entry.reason for entry in skipped}, Constants(model)
    nodes = [node for node in all_nodes(model.proto.graph) if node.output and node.output[0] not in constants]
    seen, causes = {name for node in nodes if is_mixq(node.op_type) for name in node.input}, Counter[str]()
    # A weight that several nodes read counts for the one whose reason is known.
    for node in sorted(nodes, key=lambda node: node.name not in reasons):
        for tensor in (t for name in node.input if name in constants for t in constants[name].tensors):
            if tensor.name not in seen and "float" in (kind := dtype_of(tensor.data_type)).name and kind.itemsize > 1:
                seen.add(tensor.name)
                causes[_cause(node, tensor.name, len(tensor.dims), reasons)] += byte_size(tensor)
    return dict(causes.most_common())


def _cause(node: NodeProto, weight: str, rank: int, reasons: dict[str, str]) -> str:
    if rank < 2:
        return "biases, norms and scales"
    if reason := reasons.get(node.name or weight):
        return reason
    return _KINDS.get(node.op_type, f"{node.op_type} nodes")
