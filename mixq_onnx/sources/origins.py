"""Saying which model a source is, in a form that can be stored in an output and tells no path."""

import os
from pathlib import Path

from onnx import ModelProto

from mixq_onnx.graph.load import load_model
from mixq_onnx.sources.locate import Source
from mixq_onnx.sources.variants import model_name
from mixq_onnx.storage.manifest import Origin, digests, mark, read_manifest


def origin_of(source: Source) -> Origin:
    """Mark a model by its contents and by its place, so that it stays the same when it is moved or trained further.

    An output of ours also carries the marks of its own source, which it shares with outputs made with other options.
    """
    first = next(iter(source.graphs.values()))
    if isinstance(first, ModelProto):  # It has no place, and only its structure outlasts training.
        weights = [(tensor.name, [*tensor.dims]) for tensor in first.graph.initializer]
        return Origin(first.graph.name, (mark(first.graph.name, weights, [x.op_type for x in first.graph.node]),))
    graph = Path(os.path.abspath(first))
    folder = graph.parent.parent if graph.parent.name == "onnx" else graph.parent
    if source.home is None:
        place, name = str(folder), model_name(graph.name) or folder.name
    else:
        place, name = source.home, Path(source.home).name if os.path.isabs(source.home) else source.name
    inherited = [output.model for output in read_manifest(graph.parent) if graph.name in output.files]
    if inherited and inherited[0].marks == (graph.parent.name,):  # An export is kept under its checkpoint's digest.
        return Origin(name, (graph.parent.name, mark(place, "")))
    files = [file for each in source.graphs.values() for file in load_model(each).files]
    marks = [mark(digests(files)), mark(place, model_name(graph.name))]
    marks += [each for model in inherited for each in model.marks]
    return Origin(inherited[0].name if inherited else name, tuple(dict.fromkeys(marks)))
