"""This module turns fused and merged nodes back into one plain node for each layer, for tools that look at layers."""

from collections.abc import Sequence
from itertools import accumulate

from onnx import NodeProto

from mixq_onnx.graph.constants import Constants
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.quantized import QuantizedNode, quantized_nodes
from mixq_onnx.graph.walk import assign, attributes, is_op, opset_of
from mixq_onnx.ops import SCHEMES, rotated_if
from mixq_onnx.ops.body import Body
from mixq_onnx.ops.fused import fusion_of
from mixq_onnx.ops.prologues import PLAIN
from mixq_onnx.passes.linear.merged_layers import parts_of, sliced


def unfuse(model: Model) -> Model:
    """Return a prepared model with a plain node for each layer, named by its key, and standard ops around it."""
    if all(layer.is_plain and len(parts_of(layer)) == 1 for layer in quantized_nodes(model)):
        return model
    editor = Editor(model)
    for layer in editor.layers():
        if not layer.is_plain:
            _spell_out_neighbours(editor, layer)
    constants = Constants(editor.settle(), {})  # The editor's own would take a run of shape inference.
    slices: dict[tuple[str, int], str] = {}
    for layer in editor.layers():
        if len(parts_of(layer)) > 1:
            _separate(editor, layer, constants, slices)
    return editor.finish()


def _spell_out_neighbours(editor: Editor, layer: QuantizedNode) -> None:
    fusion, op, old = fusion_of(layer.op), rotated_if(layer.op.rotated, SCHEMES[layer.scheme]), layer.node
    values = dict(zip((*layer.op.inputs, *layer.op.outputs), (*old.input, *old.output), strict=True))
    b, x = editor.builder(layer.key), values["x"]
    if fusion.addend:
        x = b("Add", x, values["addend"], outputs=[values["sum"]] if "sum" in values else None)
    if fusion.prologue != PLAIN:
        body = Body(opset_of(layer.model.proto))
        result = body.narrow(fusion.prologue.body(body, body.fp32("x")))
        transformed = values.get("transformed") or editor.names.fresh(f"{layer.key}/transformed")
        b.inline(body.nodes, values | {"x": x, result: transformed}, old)
        x = transformed
    y = editor.names.fresh(f"{layer.key}/product") if fusion.residual else values["y"]
    node = _like(old, [x, *(values[role] for role in op.stored)], y)
    node.op_type = op.name
    assign(node.attribute, [attribute for attribute in old.attribute if attribute.name not in fusion.prologue.options])
    b.nodes.append(node)
    if fusion.residual:
        b("Add", y, values["residual"], outputs=[values["y"]])
    editor.replace(old, b.nodes)


def _separate(editor: Editor, layer: QuantizedNode, constants: Constants, slices: dict[tuple[str, int], str]) -> None:
    """Give each part its own node. They take over from the Split, and where there is none a Concat joins them."""
    parts, whole, b = parts_of(layer), layer.node.output[0], editor.builder(layer.key)
    widths = [part.n for part in parts]
    split = _split_into(widths, editor.flow.only_reader(whole), constants)
    outputs = list(split.output) if split else [editor.names.fresh(f"{part.key}/output") for part in parts]
    for part, stop, output in zip(parts, accumulate(widths), outputs, strict=True):
        inputs = [layer.node.input[0]]
        for role, tensor in layer.tensors.items():
            if role in layer.op.per_channel and (tensor.name, stop) not in slices:
                name = slices[tensor.name, stop] = editor.names.fresh(f"{part.key}.{role}")
                editor.add_tensor(sliced(editor.model.weights, name, tensor, stop - part.n, stop))
            inputs.append(slices[tensor.name, stop] if role in layer.op.per_channel else tensor.name)
        b.nodes.append(_like(layer.node, inputs, output))
        b.nodes[-1].name = part.key
        del b.nodes[-1].metadata_props[:]
    if not split:
        b("Concat", *outputs, outputs=[whole], axis=-1)
    editor.replace(layer.node, b.nodes)


def _split_into(widths: list[int], node: NodeProto | None, constants: Constants) -> NodeProto | None:
    if not node or not is_op(node, "Split") or attributes(node).get("axis") != -1 or node.input[-1] not in constants:
        return None
    return node if constants[node.input[-1]].read().tolist() == widths else None


def _like(node: NodeProto, inputs: Sequence[str], output: str) -> NodeProto:
    copy = NodeProto()
    copy.CopyFrom(node)
    copy.input[:], copy.output[:] = inputs, [output]
    return copy
