"""This module puts a cheap stand-in in the place of each mixture of experts, for the thin form of a model.

The stand-in depends on x and on the sum of each token's shares, but not on which experts were chosen. The least
rounding can change that choice, and would fail a sound rewrite elsewhere in the graph.
"""

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.experts import float_mixtures, quantized_mixtures
from mixq_onnx.graph.model import Model
from mixq_onnx.passes.experts.take import take_experts

_SIZE = 0.05  # A larger result would hide errors in the rest of a small model.


def without_experts(model: Model) -> Model:
    """Return a prepared model with the same stand-in for a mixture in any form, quantized or not."""
    taken = take_experts(model).model
    if not (float_mixtures(taken) or quantized_mixtures(taken)):
        return model
    editor = Editor(taken)
    for mixture in (*float_mixtures(editor.model), *quantized_mixtures(editor.model)):
        b, (x, _, shares) = editor.builder("thin"), mixture.node.input[:3]
        y = b("Mul", b("Tanh", b.fp32(x)), b("Mul", b("ReduceSum", b.fp32(shares), [-1]), _SIZE))
        b("Cast", y, outputs=mixture.node.output, to=mixture.element_type)
        editor.replace(mixture.node, b.nodes)
    return editor.finish()
