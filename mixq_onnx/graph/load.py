"""This module opens a model, and checks everything that can be checked without reading the weights."""

import os
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, numpy_helper

from mixq_onnx.graph import wire
from mixq_onnx.graph.limits import check_limits, too_deep
from mixq_onnx.graph.model import Model, PartReader, Weights, byte_size, copied, is_lazy
from mixq_onnx.graph.runs import expand_runs
from mixq_onnx.graph.validity import check_validity
from mixq_onnx.graph.walk import all_tensors, opset_of
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import StrPath, naming, refuse_lfs_pointer

ModelSource = StrPath | ModelProto


def load_model(source: ModelSource) -> Model:
    """Return a checked model whose large tensors are lazy. The source is never changed.

    A built model's runs become their nodes again.
    """
    model = _from_proto(source) if isinstance(source, ModelProto) else _from_file(Path(source))
    if not model.proto.graph.output or not model.proto.opset_import:
        raise MixQError(f"{model.name} is not a whole ONNX model: it has no graph outputs or no opset")
    newest = onnx.defs.onnx_opset_version()
    if opset_of(model.proto) > newest:
        raise MixQError(
            f"{model.name} uses opset {opset_of(model.proto)}, but onnx {onnx.__version__} knows only up to {newest}; "
            "upgrade onnx and onnxruntime"
        )
    expand_runs(model.proto)
    check_limits(model.proto, model.name)
    check_validity(model.proto, model.name)
    return model


def read_graph(path: Path) -> tuple[ModelProto, list[tuple[TensorProto, int, int]]]:
    """Return a file's graph, and the offset and length of each large tensor's bytes, which were left out."""
    proto = ModelProto()
    skipped: list[tuple[TensorProto, int, int]] = []
    with naming(path, "read the model"):
        if path.exists() and not path.is_file():
            raise MixQError(f"{path} is {'a folder' if path.is_dir() else 'not a plain file'}; name the .onnx file")
        refuse_lfs_pointer(path)
        with path.open("rb") as file:
            try:
                wire.skim(file, path.stat().st_size, proto, lambda *found: skipped.append(found))
            except wire.TooDeepError:
                raise too_deep(str(path)) from None
            except DecodeError as error:
                raise MixQError(f"{path} is not an ONNX model, or is cut off") from error
    return proto, skipped


def _from_file(path: Path) -> Model:
    proto, skipped = read_graph(path)
    weights = Weights()
    files = {path: None}
    for tensor in list(filter(is_lazy, all_tensors(proto))):
        file, offset, length = _external_range(tensor, path)
        files[file] = None
        weights.defer(tensor, PartReader(partial(_read, file.absolute(), offset), length))
        if length < wire.LARGE:
            weights.embed(tensor)
    for tensor, offset, length in skipped:
        _check_length(tensor, length, path)
        weights.defer(tensor, PartReader(partial(_read, path.absolute(), offset), length))
    for tensor in all_tensors(proto):
        if not is_lazy(tensor) and _is_large(tensor, path):  # stored as a list of numbers, which can't be skimmed
            data = _raw(tensor)
            weights.defer(tensor, data.view)
    return Model(copied(proto), weights, str(path), tuple(files))


def _from_proto(source: ModelProto) -> Model:
    name = "the given ModelProto"
    proto = copied(source)
    weights = Weights()
    for tensor, original in zip(all_tensors(proto), all_tensors(source), strict=True):
        if is_lazy(tensor):
            raise MixQError(f"{name} has external data that is not loaded ({tensor.name!r}); pass its path instead")
        if _is_large(tensor, name):
            weights.defer(tensor, partial(_raw, original))
    # A message keeps the memory of cleared fields until it is dropped.
    return Model(copied(proto), weights, name)


def _is_large(tensor: TensorProto, name: object) -> bool:
    if tensor.data_type == TensorProto.STRING:
        return False
    size = _size(tensor, name)
    if tensor.HasField("raw_data"):
        _check_length(tensor, len(tensor.raw_data), name)
    else:
        try:
            numpy_helper.to_array(tensor)
        except ValueError as error:
            raise MixQError(f"{name} is damaged: tensor {tensor.name!r} doesn't fill its shape") from error
    return size >= wire.LARGE


def _raw(tensor: TensorProto) -> np.ndarray:
    if not tensor.HasField("raw_data"):
        tensor = numpy_helper.from_array(numpy_helper.to_array(tensor))
    return np.frombuffer(tensor.raw_data, np.uint8)


def _size(tensor: TensorProto, name: object) -> int:
    if tensor.data_type not in onnx.helper.get_all_tensor_dtypes() or min(tensor.dims, default=0) < 0:
        raise MixQError(f"{name} is damaged: tensor {tensor.name!r} has an unknown type or a negative size")
    return byte_size(tensor)


def _check_length(tensor: TensorProto, length: int, name: object) -> None:
    if length != (size := _size(tensor, name)):
        raise MixQError(f"{name} is damaged: tensor {tensor.name!r} has {length} bytes where its shape needs {size}")


def _external_range(tensor: TensorProto, path: Path) -> tuple[Path, int, int]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    offset, length = entries.get("offset", "0"), entries.get("length", str(_size(tensor, path)))
    if not isinstance(location, str) or not location or "\0" in location or not (offset + length).isdecimal():
        raise MixQError(f"{path} is damaged: tensor {tensor.name!r} has a bad external data entry")
    _check_length(tensor, int(length or 0), path)
    file = path.parent / location
    # A download cache links the model and its data into one other folder, so the model's real folder counts too.
    real = Path(os.path.realpath(file))
    if Path(location).is_absolute() or not any(
        map(real.is_relative_to, (path.parent.resolve(), path.resolve().parent))
    ):
        raise MixQError(f"{path}: the external data path {location!r} leads outside the model's folder")
    with naming(f"{path}: external data {file}", "be read"):
        if not file.is_file():
            raise MixQError(f"{path}: its external data file {file} is missing")
        size, end = file.stat().st_size, int(offset or 0) + int(length or 0)
        if size < end:
            refuse_lfs_pointer(file)
            raise MixQError(f"{path}: its external data file {file} is cut off: {size} bytes of at least {end}")
    return file, int(offset or 0), int(length or 0)


def _read(path: Path, offset: int, start: int, length: int) -> np.ndarray:
    with naming(path, "read weights"):
        data = np.fromfile(path, np.uint8, length, offset=offset + start)
    if data.size < length:
        raise MixQError(f"{path} became shorter while it was being read")
    return data
