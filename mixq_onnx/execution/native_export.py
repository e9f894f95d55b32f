"""This module holds `export_native`, which puts each MixQ node's Q/DQ form in its place and saves the model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from mixq_onnx.execution.verification.lowered_layers import find_lowering_fault
from mixq_onnx.execution.verification.rewrites import expand_checked
from mixq_onnx.execution.verification.verifier import UNCHECKED, Verifier
from mixq_onnx.graph.branches import copy_for_each_scope
from mixq_onnx.graph.experts import quantized_mixtures
from mixq_onnx.graph.load import ModelSource, load_model
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.opset import raise_opset
from mixq_onnx.graph.prepare import inline_all, prepare
from mixq_onnx.graph.quantized import QuantizedNode, mixq_nodes, quantized_nodes
from mixq_onnx.graph.save import record_version, save_model
from mixq_onnx.graph.schemas import is_standard
from mixq_onnx.graph.walk import all_nodes, is_op, opset_of
from mixq_onnx.ops.attention import Attention
from mixq_onnx.passes.fusion.unfuse import unfuse
from mixq_onnx.passes.normalize.expand import FOR_TENSORRT, with_dequantized_tables
from mixq_onnx.passes.order import cleaned
from mixq_onnx.passes.qdq.forms import form_of
from mixq_onnx.passes.qdq.lower import lower
from mixq_onnx.storage.folder import graph_in_folder, writing_folder
from mixq_onnx.storage.origins import origin_of
from mixq_onnx.storage.ownership import Contents
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import StrPath, check_outputs, existing_folder
from mixq_onnx.support.keywords import checking_keywords
from mixq_onnx.support.progress import Progress, silent
from mixq_onnx.support.scratch import Scratch

_COPIES = "Branches that share a weight each get a copy, as TensorRT demands. The engine stores the weight once."


@dataclass(frozen=True)
class NativeExport:
    files: tuple[Path, ...]
    """The model file, then its external data if it has any."""
    schemes: tuple[str, ...]
    """Of each layer."""
    notes: tuple[str, ...]


@checking_keywords
def export_native(model: ModelSource, output: StrPath, *, progress: Progress = silent) -> NativeExport:
    """Write a model that `quantize` made as one of standard ops, with no MixQ node and no function."""
    loaded = load_model(model)
    file = graph_in_folder(output, loaded.files)
    if file is None:
        check_outputs([output], loaded.files)
        return _export(loaded, Path(output), progress)
    origin = origin_of([loaded])
    contents = Contents(command="export", origin=origin, graphs={file.name: loaded}, is_whole=False)
    with writing_folder(file.parent, contents, loaded.files) as draft:
        result = _export(loaded, draft / file.name, progress)
    return replace(result, files=tuple(file.with_name(each.name) for each in result.files))


def _export(loaded: Model, output: Path, progress: Progress) -> NativeExport:
    expanded, verifier = expand_checked(cleaned(prepare(loaded)), FOR_TENSORRT, Verifier)
    source = with_dequantized_tables(unfuse(expanded.model))
    if mixtures := quantized_mixtures(source):
        raise MixQError(
            f"{source.name}: '{mixtures[0].key}' is a mixture of experts, which Q/DQ ops can't express. "
            "Quantize with --exclude expert, or keep the plugin with `mixq build`."
        )
    layers = quantized_nodes(source)
    if not layers:
        raise MixQError(f"{source.name} has no MixQ layers to export; first quantize its layers with `mixq quantize`")
    for layer in layers:
        if layer.op.dynamic:
            raise MixQError(
                f"{source.name}: layer '{layer.key}' finds outliers at run time, which in standard ops would take a "
                "float copy of its weights. Quantize without --dynamic-outliers, or keep the plugin with `mixq build`."
            )
    if any(op.layout == "varlen" for op in _attention(source)):
        raise MixQError(
            f"{source.name} has its padding removed, which pays only with the attention plugin. "
            "Quantize without --remove-padding, or keep the plugin with `mixq build`."
        )
    target = inline_all(raise_opset(source, max(form_of(layer.op).opset for layer in layers)))
    scratch, verdict = Scratch(existing_folder(output)), verifier.verdict(target, {}, ())
    if fault := verdict.fault or find_lowering_fault(target, partial(lower, scratch=scratch)):
        raise MixQError(f"{source.name} doesn't match its native form, so nothing was written: {fault}")
    target = lower(target, scratch, progress)
    copied = copy_for_each_scope(target.proto.graph, lambda node: is_op(node, "DequantizeLinear"))
    files = save_model(record_version(target), output, progress)
    unchecked = [UNCHECKED.format(verdict.obstacle)] if verdict.obstacle else []
    notes = (*_notes(source, target, layers), *([_COPIES] if copied else []), *expanded.notes, *unchecked)
    return NativeExport(files, tuple(layer.op.scheme for layer in layers), notes)


def _attention(model: Model) -> list[Attention]:
    return [op for _, op in mixq_nodes(model) if isinstance(op, Attention)]


def _notes(source: Model, target: Model, layers: Sequence[QuantizedNode]) -> Iterator[str]:
    yield from filter(None, dict.fromkeys(form_of(layer.op).note for layer in layers))
    if _attention(source):
        yield (
            "Fused attention is spelled out in fp32. "
            "For speed, quantize without --fuse-attention, so that TensorRT sees the model's own attention."
        )
    if (before := opset_of(source.proto)) != (after := opset_of(target.proto)):
        yield f"Converted from opset {before} to {after}, which the Q/DQ nodes need."
    if others := {node.op_type for node in all_nodes(target.proto.graph) if not is_standard(node, after)}:
        yield f"The model's other custom ops remain, and may need plugins of their own: {', '.join(sorted(others))}."
