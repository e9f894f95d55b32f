"""This module makes ONNX Runtime's CPU provider round every 16-bit value, as the file says and as a GPU does.

That provider computes most fp16 nodes in fp32 and skips the rounding between them, which hides an overflow. It has no
bf16 arithmetic at all. It does respect a Cast that the graph states, so here each node computes in fp32 between Casts.
"""

from onnx import NodeProto, TensorProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.prepare import inline_all
from mixq_onnx.graph.schemas import element_types, signature
from mixq_onnx.graph.walk import RESHAPES, is_op, subgraphs
from mixq_onnx.graph.widen import uses_type, widen

MOVING = (
    *(*RESHAPES, "Identity", "Transpose", "Expand", "Tile", "Slice", "Split", "Concat", "Where", "Trilu", "Pad"),
    *("Gather", "GatherElements", "GatherND", "Compress"),
)
"""Each number that these ops give is one of those that they read, or zero."""


def round_fp16(model: Model) -> Model:
    """Return a prepared model that rounds each fp16 result. Its inputs, outputs and weights keep their types."""
    if not uses_type(model.proto, TensorProto.FLOAT16):
        return model
    editor = Editor(inline_all(model))
    narrow = _values_of_type(editor, TensorProto.FLOAT16)
    for node in editor.nodes():
        # A MixQ node rounds in its function, and an op of the user's own has no signature and runs as it is.
        reads_and_writes = not narrow.isdisjoint(node.input) and not narrow.isdisjoint(node.output)
        if reads_and_writes and _may_round(node) and _takes_fp32(editor, node, narrow):
            before, after = editor.builder("widened"), editor.builder("rounded")
            node.input[:] = [before.fp32(name) if name in narrow else name for name in node.input]
            for index, name in enumerate(node.output):
                if name in narrow:
                    node.output[index] = editor.names.fresh(name)
                    after("Cast", node.output[index], outputs=[name], to=TensorProto.FLOAT16)
            editor.replace(node, [*before.nodes, node, *after.nodes])
    return editor.settle()


def round_bf16(model: Model) -> Model:
    """Return a prepared model that has fp32 for bf16, inputs and outputs included, and rounds each result to bf16."""
    if not uses_type(model.proto, TensorProto.BFLOAT16):
        return model
    model = inline_all(model)
    narrow = _values_of_type(Editor(model), TensorProto.BFLOAT16)
    editor = Editor(widen(model, [TensorProto.BFLOAT16]))
    for node in filter(_may_round, editor.nodes()):
        b = editor.builder("rounded")
        for index, name in enumerate(node.output):
            if name in narrow:
                node.output[index] = editor.names.fresh(name)
                b("Cast", b("Cast", node.output[index], to=TensorProto.BFLOAT16), outputs=[name], to=TensorProto.FLOAT)
        editor.insert(node, b.nodes)
    return editor.settle()


def _values_of_type(editor: Editor, wanted: int) -> set[str]:
    return {name for name, found in element_types(editor.model, editor.types).items() if found == wanted}


def _may_round(node: NodeProto) -> bool:
    """Return whether a node computes new numbers. Those of a body are rounded where they are made."""
    return not is_op(node, *MOVING, "Constant", "ConstantOfShape") and not any(subgraphs(node))


def _takes_fp32(editor: Editor, node: NodeProto, narrow: set[str]) -> bool:
    if is_op(node, "Cast", "CastLike", "BitCast") or not (found := signature(node, editor.model.proto)):
        return False
    parameters = zip(node.input, found.inputs, strict=True)
    return all(TensorProto.FLOAT in parameter.allowed for name, parameter in parameters if name in narrow)
