"""This module warns where quantizing saves memory but no time. docs/performance.md has the measurements."""

from collections import Counter

from mixq_onnx.graph.experts import quantized_mixtures
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.quantized import QuantizedNode, quantized_nodes

_SMALL_NODE = 1 << 22  # weights. In a smaller node, quantizing the activations costs what the product saves.
_SMALL = "in small layers with no norm or activation fused in, which are slower than fp16 beyond 256 tokens a call"
_FLOAT_PRODUCT = "in a weight-only scheme, which is a little slower than fp16 beyond about 256 tokens a call"


def speed_warnings(model: Model) -> tuple[str, ...]:
    """Return a warning for each drawback that most weights have. Merged layers count as one."""
    nodes = quantized_nodes(model)
    total, affected = sum(node.n * node.k for node in nodes), Counter[str]()
    total += sum(mixture.weights for mixture in quantized_mixtures(model))
    for node in nodes:
        affected.update(dict.fromkeys(_drawbacks(node), node.n * node.k))
    return tuple(
        f"{weights / total:.0%} of the quantized weights are {drawback} (measured on an H100)."
        for drawback, weights in affected.items()
        if 2 * weights > total
    )


def _drawbacks(node: QuantizedNode) -> list[str]:
    small = [_SMALL] if node.n * node.k < _SMALL_NODE and node.op.is_plain else []
    return small + ([] if node.op.rows else [_FLOAT_PRODUCT])
