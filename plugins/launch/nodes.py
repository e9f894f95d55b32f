"""Every kind of node that has kernels."""

from mixq_onnx.plugins.launch.attention_node import AttentionNode
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.node import Node

NODE_TYPES: dict[str, type[Node]] = {name: kind for kind in (LinearNode, AttentionNode) for name in kind.ops}
"""By op type."""
