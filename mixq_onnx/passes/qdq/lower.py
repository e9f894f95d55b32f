"""This pass puts each MixQ layer's Q/DQ form in its place, and the nodes of its function in that of attention."""

from onnx import NodeProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.prepare import inline_all
from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.graph.surgery import pruned
from mixq_onnx.graph.walk import all_nodes, assign, defined, is_op
from mixq_onnx.passes.linear.find import PART_OF_A_LAYER
from mixq_onnx.passes.qdq.forms import form_of
from mixq_onnx.support.progress import Progress, silent, tracked
from mixq_onnx.support.scratch import Scratch


def lower(model: Model, scratch: Scratch, progress: Progress = silent) -> Model:
    """Return a model of standard ops for one whose layers are plain, and whose opset is high enough for their forms."""
    return _without_functions(_lowered(model, scratch, progress))


def _lowered(model: Model, scratch: Scratch, progress: Progress) -> Model:
    """Return the model with standard ops for its layers. One layer's weights are in memory at a time."""
    editor = Editor(model)
    layers, top = editor.layers(), set(defined(editor.graph))
    for layer in tracked(layers, "Converting", len(layers), progress):
        editor.replace(layer.node, _nodes(editor, layer, layer.node.output[0] not in top, scratch))
    return editor.finish()


def _without_functions(model: Model) -> Model:
    """Return a model, whose layers are lowered, with the nodes of their functions for its attention nodes."""
    model = pruned(inline_all(model, ours_too=True))
    proto = model.proto
    domains = {"", "ai.onnx", *(node.domain for node in all_nodes(proto.graph))}
    assign(proto.opset_import, [entry for entry in proto.opset_import if entry.domain in domains])
    return model


def _nodes(editor: Editor, layer: QuantizedNode, nested: bool, scratch: Scratch) -> list[NodeProto]:
    form, packed, b = form_of(layer.op), layer.read(), editor.builder(layer.key)
    values = {"x": layer.node.input[0], form.nodes(b, packed, nested=nested): layer.node.output[0]}
    read = {name for node in b.nodes for name in node.input}
    for role, array in form.arrays(packed).items():
        if role in read:
            values[role] = editor.store_weight(f"{layer.key}.native.{role}", array, scratch)
    b.bind(values, layer.node)
    product, *others = (node for node in b.nodes if is_op(node, "MatMul"))
    product.name = layer.node.name
    for node in others:
        node.doc_string = PART_OF_A_LAYER
    return b.nodes
