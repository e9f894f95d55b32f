"""This module cuts wide MixQ nodes into pieces for a run on their functions, which hold a weight twice in fp32."""

from onnx import TensorProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.graph.walk import attributes
from mixq_onnx.passes.experts.spell import spell_quantized_experts
from mixq_onnx.quantization.calibration.runner import room

MOST_WEIGHTS = 1 << 23
"""In one piece, on the CPU."""
_MOST_STACKED = 1 << 27  # weights of a mixture of experts, past which a stage holds only some of its experts


def in_pieces(model: Model) -> Model:
    """Return a model that gives the same values, since each output channel is computed on its own."""
    editor, most = Editor(spell_quantized_experts(model, _MOST_STACKED)), MOST_WEIGHTS * room()
    for layer in editor.layers():
        can_slice = layer.tensors["weight"].data_type == TensorProto.INT8  # Slice takes no FP8.
        if can_slice and layer.n * layer.k > most:
            _cut(editor, layer, most)
    return editor.settle()


def _cut(editor: Editor, layer: QuantizedNode, most: int) -> None:
    b, step, pieces = editor.builder(layer.key), max(most // layer.k, 1), []
    axes = dict.fromkeys(layer.op.per_channel, 0) | {"residual": -1}
    for start in range(0, layer.n, step):
        inputs = [
            b("Slice", name, [start], [start + step], [axes[role]]) if role in axes else name
            for role, name in zip(layer.op.inputs, layer.node.input, strict=True)
        ]
        pieces.append(b.several(len(layer.op.outputs), layer.op.name, *inputs, **attributes(layer.node))[0])
    b.nodes[-1].output[1:] = layer.node.output[1:]
    b("Concat", *pieces, outputs=layer.node.output[:1], axis=-1)
    editor.replace(layer.node, b.nodes)
