"""Every kind of node that has kernels."""

from mixq_onnx.plugins.launch.attention_node import AttentionNode
from mixq_onnx.plugins.launch.cached_attention import CachedAttentionNode
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.node import Node

PLUGIN_TYPES: dict[str, type[Node]] = {name: kind for kind in (LinearNode, AttentionNode) for name in kind.ops}
"""Those that are TensorRT plugins too, by op type."""
NODE_TYPES = PLUGIN_TYPES | dict.fromkeys(CachedAttentionNode.ops, CachedAttentionNode)
