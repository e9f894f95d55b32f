"""This module holds `export_native`, which puts each MixQ node's Q/DQ form in its place and saves the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnx import NodeProto

from mixq_onnx.graph.branches import copy_for_each_scope
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.load import ModelSource, load_model
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.opset import raise_opset
from mixq_onnx.graph.prepare import inline_all, prepare
from mixq_onnx.graph.quantized import QuantizedNode, quantized_nodes
from mixq_onnx.graph.save import save_model
from mixq_onnx.graph.schemas import is_standard
from mixq_onnx.graph.surgery import pruned
from mixq_onnx.graph.walk import all_nodes, assign, defined, is_op, opset_of
from mixq_onnx.ops.attention import ATTENTION, Attention
from mixq_onnx.passes.fusion.unfuse import unfuse
from mixq_onnx.passes.linear.find import PART_OF_A_LAYER
from mixq_onnx.passes.normalize.expand import FOR_TENSORRT, expand, with_dequantized_tables
from mixq_onnx.passes.qdq.forms import FORMS
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import StrPath, check_outputs, existing_folder, output_file
from mixq_onnx.support.progress import Progress, silent, tracked
from mixq_onnx.support.scratch import Scratch

_COPIES = "Branches that share a weight each get a copy, as TensorRT demands. The engine stores the weight once."


@dataclass(frozen=True)
class NativeExport:
    files: tuple[Path, ...]
    """The model file, then its external data if it has any."""
    schemes: tuple[str, ...]
    """Of each layer."""
    notes: tuple[str, ...]


def export_native(model: ModelSource, output: StrPath, *, progress: Progress = silent) -> NativeExport:
    """Write a model that `quantize` made as one of standard ops, with no MixQ node and no function."""
    loaded = load_model(model)
    output = output_file(output, loaded.files)
    check_outputs([output], loaded.files)
    source = with_dequantized_tables(expand(unfuse(pruned(prepare(loaded))), FOR_TENSORRT).model)
    layers = quantized_nodes(source)
    if not layers:
        raise MixQError(f"{source.name} has no MixQ layers to export; first quantize its layers with `mixq quantize`")
    for layer in layers:
        if layer.op.name not in FORMS:
            raise MixQError(
                f"{source.name}: layer '{layer.key}' finds outliers at run time, which in standard ops would take a "
                "float copy of its weights. Quantize without --dynamic-outliers, or keep the plugin with `mixq build`."
            )
    if any(op.layout == "varlen" for op in _attention(source)):
        raise MixQError(
            f"{source.name} has its padding removed, which pays only with the attention plugin. "
            "Quantize without --remove-padding, or keep the plugin with `mixq build`."
        )
    target = inline_all(raise_opset(source, max(FORMS[layer.op.name].opset for layer in layers)))
    target = _without_functions(_lowered(target, Scratch(existing_folder(output)), progress))
    copied = copy_for_each_scope(target.proto.graph, lambda node: is_op(node, "DequantizeLinear"))
    files = save_model(target, output, progress)
    notes = (*_notes(source, target, layers), *([_COPIES] if copied else []))
    return NativeExport(files, tuple(layer.scheme for layer in layers), notes)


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


def _attention(model: Model) -> list[Attention]:
    return [ATTENTION[node.op_type] for node in all_nodes(model.proto.graph) if node.op_type in ATTENTION]


def _nodes(editor: Editor, layer: QuantizedNode, nested: bool, scratch: Scratch) -> list[NodeProto]:
    form, packed, b = FORMS[layer.op.name], layer.read(), editor.builder(layer.key)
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


def _notes(source: Model, target: Model, layers: Sequence[QuantizedNode]) -> Iterator[str]:
    yield from filter(None, dict.fromkeys(FORMS[layer.op.name].note for layer in layers))
    if _attention(source):
        yield (
            "Fused attention is spelled out in fp32. "
            "For speed, quantize without --fuse-attention, so that TensorRT sees the model's own attention."
        )
    if (before := opset_of(source.proto)) != (after := opset_of(target.proto)):
        yield f"Converted from opset {before} to {after}, which the Q/DQ nodes need."
    if others := {node.op_type for node in all_nodes(target.proto.graph) if not is_standard(node, after)}:
        yield f"The model's other custom ops remain, and may need plugins of their own: {', '.join(sorted(others))}."
