"""Every kind of node that has kernels."""

from mixq_onnx.plugins.attention_node import AttentionNode
from mixq_onnx.plugins.linear_node import LinearNode
from mixq_onnx.plugins.node import Node

NODE_TYPES: dict[str, type[Node]] = {name: kind for kind in (LinearNode, AttentionNode) for name in kind.ops}
"""By op type."""
