"""Saying which model a source is, in a form that can be stored in an output and tells no path."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from mixq_onnx.graph.model import Model
from mixq_onnx.storage.manifest import Origin, digests, mark, read_manifest
from mixq_onnx.support.parallel import in_background

CACHED_EXPORT = "cache"
"""The command in the manifest of an exported checkpoint, whose only mark is the digest of that checkpoint."""

_PRECISION = re.compile(r"[_.-]((b?fp?|u?int|q|bnb)\d\w*|w\d+(a\d+)?|quant(ized)?|mixq)(?![a-z])", re.IGNORECASE)
_USUAL_NAME = re.compile(r"model|(en|de)coder(_with_past)?(_model)?(_merged)?|embed_tokens|(vision|audio)_encoder")


def origin_of(graphs: Sequence[Model], home: str | None = None) -> Callable[[], Origin]:
    """Mark a model by its contents and by its place, so that it stays the same when it is moved or trained further.

    `home` is the place of a model whose graphs are in a cache. An output of ours also carries the marks of its own
    source, which it shares with the outputs that other options gave. Hashing a large model takes many seconds, so it
    goes on beside the caller's work, and the function that is returned waits for it.
    """
    if not graphs[0].files:  # A model in memory has no place, and only its structure outlasts training.
        graph = graphs[0].proto.graph
        weights = [(tensor.name, [*tensor.dims]) for tensor in graph.initializer]
        return lambda: Origin("a model in memory", (mark(graph.name, weights, [node.op_type for node in graph.node]),))
    file = Path(os.path.abspath(graphs[0].files[0]))
    place = home or str(file.parent.parent if file.parent.name == "onnx" else file.parent)
    stem = _PRECISION.sub("", file.stem)
    own_name = "" if _USUAL_NAME.fullmatch(stem) else stem  # It tells apart the models of one folder.
    name = (own_name or Path(place).name) if os.path.isabs(place) else place
    earlier = next((output for output in read_manifest(file.parent) if file.name in output.files), None)
    if earlier and earlier.command == CACHED_EXPORT:
        return lambda: Origin(name, (*earlier.model.marks, mark(place, own_name)))
    contents = in_background(digests, [each for graph in graphs for each in graph.files])
    name, inherited = (earlier.model.name, earlier.model.marks) if earlier else (name, ())
    return lambda: Origin(name, tuple(dict.fromkeys((mark(contents.result()), mark(place, own_name), *inherited))))
