"""This module writes a model one tensor at a time, so that at every moment the old model is whole or the new one is.

A model too large for one file gets a data file that is named after its contents. That file is put in place first, and
never over different bytes. Replacing the small model file then switches to it in one step.
"""

import fnmatch
import glob
import hashlib
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto

from mixq_onnx.graph.load import read_graph
from mixq_onnx.graph.local_paths import remove_local_paths
from mixq_onnx.graph.model import Model, byte_size, copied, is_lazy
from mixq_onnx.graph.walk import all_tensors, assign
from mixq_onnx.graph.wire import field_header
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import TOKEN, atomic_write, draft, durable, naming, only_writer, resolved
from mixq_onnx.support.progress import Progress, silent, tracked
from mixq_onnx.support.version import VERSION

ONE_FILE_LIMIT = 2_000_000_000
"""Protobuf ends at 2 GiB."""
_HELPERS, _HASHED = 5, 1 << 22  # threads, and the bytes that each hashes at a time. One would be slower than writing.
_ALIGNMENT = 4096  # lets a runtime map tensors into memory
VERSION_KEY = "mixq.version"


def record_version(model: Model) -> Model:
    """Return a copy whose metadata names this release. The producer's name and version stay the source's."""
    model = model.copy()
    entries = model.proto.metadata_props
    assign(entries, [entry for entry in entries if entry.key != VERSION_KEY])
    entries.add(key=VERSION_KEY, value=VERSION)
    return model


def save_model(model: Model, path: Path, progress: Progress = silent) -> tuple[Path, ...]:
    """Write a prepared model, without the local paths in it. Returns its files, the model file first."""
    model = model.complete()
    remove_local_paths(model.proto)
    with naming(path, "write"), only_writer(resolved(path)):  # or one would take the other's files for leftovers
        _remove_leftovers(path, model.files)
        try:
            if model.size > ONE_FILE_LIMIT:
                return _save_with_data(model, path, _contents(model, progress))
            model.weights.embed_nested(model.proto)
            return _save_whole(model, path, _contents(model, progress))
        finally:
            _remove_leftovers(path, model.files)


_Pieces = Iterable[np.ndarray]
"""One tensor's bytes."""


def _contents(model: Model, progress: Progress) -> Iterator[_Pieces]:
    lazy = list(filter(is_lazy, all_tensors(model.proto)))
    return (model.weights.pieces(tensor) for tensor in tracked(lazy, "Writing", len(lazy), progress))


def _save_whole(model: Model, path: Path, contents: Iterable[_Pieces]) -> tuple[Path, ...]:
    proto = copied(model.proto)
    lazy = [tensor for tensor in model.proto.graph.initializer if is_lazy(tensor)]
    assign(proto.graph.initializer, [tensor for tensor in proto.graph.initializer if not is_lazy(tensor)])
    graph = proto.graph.SerializeToString()
    # The opset follows the graph, as protobuf would have it: a file that is cut off then lacks it.
    opsets = ModelProto(opset_import=proto.opset_import).SerializeToString()
    proto.ClearField("graph")
    proto.ClearField("opset_import")
    headers = [_tensor_header(tensor) for tensor in lazy]
    graph_size = len(graph) + sum(map(len, headers)) + sum(map(byte_size, lazy))
    with atomic_write(path) as file:
        file.write(proto.SerializeToString() + field_header(ModelProto.GRAPH_FIELD_NUMBER, graph_size) + graph)
        for pieces, header in zip(contents, headers, strict=True):
            file.write(header)
            file.writelines(piece.data for piece in pieces)
        file.write(opsets)
    return (path,)


def _tensor_header(tensor: TensorProto) -> bytes:
    """Return all of an initializer's serialized form but its raw data, which comes last."""
    rest = TensorProto()
    rest.CopyFrom(tensor)
    rest.ClearField("external_data")
    rest.ClearField("data_location")
    fields = rest.SerializeToString() + field_header(TensorProto.RAW_DATA_FIELD_NUMBER, byte_size(tensor))
    return field_header(GraphProto.INITIALIZER_FIELD_NUMBER, len(fields) + byte_size(tensor)) + fields


def _save_with_data(model: Model, path: Path, contents: Iterable[_Pieces]) -> tuple[Path, ...]:
    proto = copied(model.proto)
    lazy = list(filter(is_lazy, all_tensors(proto)))
    digest, offsets = hashlib.sha256(), []
    target = resolved(path)
    with draft(path, subject=f"{target}.<hash>.data, the weights of {path}") as name:
        with durable(name, like=path) as file, ThreadPoolExecutor(_HELPERS) as helpers:
            flushing = helpers.submit(os.fsync, file.fileno())
            for pieces in contents:
                if flushing.done():  # The disk works all along, and not only at the end.
                    flushing.result()
                    flushing = helpers.submit(os.fsync, file.fileno())
                padding = bytes(-file.tell() % _ALIGNMENT)
                offsets.append(file.tell() + len(padding))
                for part in chain([memoryview(padding)], (piece.data for piece in pieces)):
                    chunks = (part[start : start + _HASHED] for start in range(0, len(part), _HASHED))
                    hashed = helpers.map(hashlib.sha256, chunks)
                    file.write(part)
                    digest.update(b"".join(each.digest() for each in hashed))
            flushing.result()
        data_path = path.with_name(f"{target.name}.{digest.hexdigest()[:16]}.data")
        stored = name.replace(target.with_name(data_path.name))
        if not data_path.exists():  # `path` links into another folder, and a runtime looks beside the link
            data_path.unlink(missing_ok=True)
            data_path.symlink_to(os.path.relpath(stored, resolved(path.parent)))
    for tensor, offset in zip(lazy, offsets, strict=True):
        del tensor.external_data[:]
        for key, value in {"location": data_path.name, "offset": offset, "length": byte_size(tensor)}.items():
            tensor.external_data.add(key=key, value=str(value))
    with atomic_write(path) as file:
        file.write(proto.SerializeToString())
    return path, data_path


def is_data_file(name: str) -> bool:
    """Return whether this is the name of external weights that `save_model` wrote."""
    return fnmatch.fnmatchcase(name, f"*.{TOKEN}.data")


def model_of(name: str) -> str:
    """Return the name of the model that a data file was written for. Any other name is returned as it is."""
    return name.rsplit(".", 2)[0] if is_data_file(name) else name


def _remove_leftovers(path: Path, sources: Iterable[Path]) -> None:
    """Delete this output's drafts from killed runs, and the data files that it no longer needs."""
    target = resolved(path)
    for stale in target.parent.glob(f".{glob.escape(target.name)}.{TOKEN}.tmp"):
        if stale.is_file():
            stale.unlink(missing_ok=True)
    remove_unused_data(path, sources)


def remove_unused_data(path: Path, sources: Iterable[Path]) -> None:
    """Delete a model's data files that no model in the folder refers to, and that are none of the `sources`."""
    target = resolved(path)
    pattern, folders = f"{glob.escape(target.name)}.{TOKEN}.data", {target.parent, resolved(path.parent)}
    links = [file for folder in folders for file in folder.glob(pattern) if file.is_symlink()]
    data_files = {*target.parent.glob(pattern), *links}
    if not data_files:
        return
    # A copy of an earlier output still needs its data, whatever the copy is called.
    neighbours = {file for folder in folders for file in folder.iterdir() if not is_data_file(file.name)}
    needed = {location for file in neighbours for location in _data_locations(file)}
    kept = set(map(resolved, sources))
    for file in data_files:
        if file.name not in needed and resolved(file) not in kept:
            with naming(file, "remove this unused data file"):
                file.unlink()


def _data_locations(path: Path) -> set[str]:
    with suppress(OSError, MixQError):  # It is no model.
        if path.is_file() and _starts_like_a_model(path):
            entries = (entry for tensor in all_tensors(read_graph(path)[0]) for entry in tensor.external_data)
            return {os.path.basename(entry.value) for entry in entries if entry.key == "location"}
    return set()


def _starts_like_a_model(path: Path) -> bool:
    """A model opens with the tag of its IR version. This spares parsing a folder's large files of other kinds."""
    with path.open("rb") as file:
        return file.read(1) == bytes([ModelProto.IR_VERSION_FIELD_NUMBER << 3])
