"""Checking that two models are a source and its quantized form, before any sample runs."""

import filecmp
from collections.abc import Sequence
from dataclasses import replace

from mixq_onnx.graph.model import Model
from mixq_onnx.graph.walk import model_nodes
from mixq_onnx.ops.builder import is_mixq
from mixq_onnx.sources.locate import Source
from mixq_onnx.support.choices import announce
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.wording import listed


def paired(original: Source, changed: Source) -> tuple[Source, Source]:
    """Return both models with their graphs under the same names."""
    if len(original.graphs) == len(changed.graphs) == 1:
        settings = original.settings if original.settings.files else changed.settings
        graphs = dict(zip(original.graphs, changed.graphs.values(), strict=True))
        return replace(original, settings=settings), replace(changed, graphs=graphs)
    if original.graphs.keys() != changed.graphs.keys():
        raise MixQError(
            f"{changed.name} has {listed(list(changed.graphs))}, but {original.name} has "
            f"{listed(list(original.graphs))}. Name two folders with the same graphs, or two files."
        )
    return original, changed


def check_pair(reference: Model, candidate: Model, backend: str) -> None:
    _check_distinct(reference, candidate, backend)
    inputs, other_inputs = ([value.name for value in model.inputs] for model in (reference, candidate))
    outputs, other_outputs = ([value.name for value in model.proto.graph.output] for model in (reference, candidate))
    if set(inputs) != set(other_inputs):
        raise MixQError(f"{candidate.name} takes {listed(other_inputs)}, but {reference.name} takes {listed(inputs)}")
    if missing := [name for name in outputs if name not in other_outputs]:
        raise MixQError(f"{candidate.name} lacks the output {listed(missing)} of {reference.name}")


def _check_distinct(reference: Model, candidate: Model, backend: str) -> None:
    """Refuse a model against itself, which passes however broken it is."""
    if backend == "trt":  # The source stays on the CPU, so this checks an engine against its own file.
        return
    advice = "Name the unmodified model first, and the quantized one second."
    if reference.files and candidate.files and reference.files[0].samefile(candidate.files[0]):
        raise MixQError(f"both models are the file {candidate.files[0]}, and any model agrees with itself. {advice}")
    is_quantized = any(is_mixq(node.op_type) for node in model_nodes(reference.proto))
    is_copy = _is_copy(reference, candidate)
    if is_quantized and is_copy:
        raise MixQError(f"{reference.name} is a copy of the quantized model, and so not its source. {advice}")
    if is_quantized:
        announce(f"{reference.name} is itself quantized, so this doesn't measure the error against the float model.")
    elif is_copy and reference.files:
        announce(f"{candidate.name} is an exact copy of {reference.name}, so the two will agree.")


def _is_copy(first: Model, second: Model) -> bool:
    if first.files and second.files:
        # A graph's file names its data file, so those of a renamed copy differ.
        ours, theirs = (model.files[1:] or model.files for model in (first, second))
        is_same_graph = len(ours) == len(theirs) and first.proto == second.proto
        return is_same_graph and all(filecmp.cmp(*pair, shallow=False) for pair in zip(ours, theirs, strict=True))
    return first.proto == second.proto and first.to_proto() == second.to_proto()


def check_logits(graphs: Sequence[Model], logits: Sequence[str], model: str) -> None:
    outputs = list({value.name: None for graph in graphs for value in graph.proto.graph.output})
    if unknown := [name for name in logits if name not in outputs]:
        raise MixQError(f"{model} has no output {listed(unknown)}. Its outputs are {listed(outputs)}.")
