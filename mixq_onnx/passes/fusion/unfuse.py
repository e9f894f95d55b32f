"""This module turns fused and merged nodes back into one plain node for each layer, for tools that look at layers."""

from itertools import accumulate

from onnx import NodeProto

from mixq_onnx.graph.constants import Constants
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model, dtype_of
from mixq_onnx.graph.quantized import QuantizedNode, quantized_nodes
from mixq_onnx.graph.walk import attributes, is_op
from mixq_onnx.ops.prologues import PLAIN
from mixq_onnx.passes.linear.factors import has_factor, unfold_factor
from mixq_onnx.passes.linear.merged_layers import parts_of, sliced


def is_unfused(layer: QuantizedNode) -> bool:
    """Return whether a node is one layer that has taken nothing in."""
    return layer.op.is_plain and len(parts_of(layer)) == 1 and not has_factor(layer)


def unfuse(model: Model) -> Model:
    """Return a prepared model with a plain node for each layer, named by its key, and standard ops around it."""
    if all(map(is_unfused, quantized_nodes(model))):
        return model
    editor = Editor(model)
    for layer in editor.layers():
        if not layer.op.is_plain:
            _spell_out_neighbours(editor, layer)
    editor.settle()
    for layer in filter(has_factor, editor.layers()):
        unfold_factor(editor, layer)
    editor.settle()
    slices: dict[tuple[str, int], str] = {}
    for layer in editor.layers():
        if len(parts_of(layer)) > 1:
            _separate(editor, layer, slices)
    return editor.finish()


def _spell_out_neighbours(editor: Editor, layer: QuantizedNode) -> None:
    fusion, op, old = layer.op.fusion, layer.op.plain, layer.node
    values = dict(zip((*layer.op.inputs, *layer.op.outputs), (*old.input, *old.output), strict=True))
    b, x = editor.builder(layer.key), "x"
    if fusion.addend:
        x = fusion.sum_body(b) if fusion.normed_addend else b("Add", x, "addend")
        values[x] = values.get("sum", x)
    if fusion.prologue != PLAIN:
        x = fusion.transformed_body(b, x)
        values[x] = values.get("transformed", x)
    options = op.attributes(layer.options, dtype_of(attributes(old)["dtype"]))
    plain = b.node(op.name, x, *op.stored, name=old.name, **options)
    plain.metadata_props.extend(old.metadata_props)
    y = plain.output[0]
    if fusion.residual:
        y = fusion.after_body(b, b.fp32(y)) if fusion.gate else b("Add", y, "residual")
    values[layer.op.heads_body(b, y)] = values["y"]
    b.bind(values, old)
    editor.replace(old, b.nodes)


def _separate(editor: Editor, layer: QuantizedNode, slices: dict[tuple[str, int], str]) -> None:
    """Give each part its own node. They take over from the Split, and where there is none a Concat joins them."""
    parts, whole, b = parts_of(layer), layer.node.output[0], editor.builder(layer.key)
    widths = [part.n for part in parts]
    split = _split_into(widths, editor.flow.only_reader(whole), editor.constants)
    outputs = list(split.output) if split else [editor.names.fresh(f"{part.key}/output") for part in parts]
    for part, stop, output in zip(parts, accumulate(widths), outputs, strict=True):
        inputs = [layer.node.input[0]]
        for role, tensor in layer.tensors.items():
            if role in layer.op.per_channel and (tensor.name, stop) not in slices:
                name = slices[tensor.name, stop] = editor.names.fresh(f"{part.key}.{role}")
                editor.add_tensor(sliced(editor.model.weights, name, tensor, stop - part.n, stop))
            inputs.append(slices[tensor.name, stop] if role in layer.op.per_channel else tensor.name)
        b(layer.op.name, *inputs, name=part.key, outputs=[output], **attributes(layer.node))
    if not split:
        b("Concat", *outputs, outputs=[whole], axis=-1)
    editor.replace(layer.node, b.nodes)


def _split_into(widths: list[int], node: NodeProto | None, constants: Constants) -> NodeProto | None:
    if not node or not is_op(node, "Split") or attributes(node).get("axis") != -1 or node.input[-1] not in constants:
        return None
    return node if constants[node.input[-1]].read().tolist() == widths else None
