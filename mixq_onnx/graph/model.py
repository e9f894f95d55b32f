"""This module holds a model as a small graph, whose large tensors are references that are read one at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path

import ml_dtypes
import numpy as np
from onnx import ModelProto, TensorProto, ValueInfoProto, helper, numpy_helper

from mixq_onnx.graph.generation import return_weights
from mixq_onnx.graph.walk import all_tensors, assign, drop, stored_names
from mixq_onnx.graph.wire import LARGE

Reader = Callable[[], np.ndarray]
"""Returns a tensor's stored bytes, as uint8."""


@dataclass(frozen=True)
class PartReader:
    """This is a `Reader` that can also read some bytes alone, so that a stack of experts is never whole in memory."""

    read: Callable[[int, int], np.ndarray]
    """It takes the first byte and the number of bytes."""
    size: int

    def __call__(self) -> np.ndarray:
        return self.read(0, self.size)


FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
"""The types in which MixQ ops compute."""
_DATA_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "uint64_data", "double_data", "external_data")
_RECENT = 3  # tensors that can only be read whole, and are kept while their entries are asked for
_MOST_PIECES = 1024
_PACKED_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2, "FLOAT6E2M3": 6, "FLOAT6E3M2": 6}


def is_lazy(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def dtype_of(element_type: int) -> np.dtype:
    return np.dtype(helper.tensor_dtype_to_np_dtype(element_type))


def byte_size(tensor: TensorProto) -> int:
    bits = _PACKED_BITS.get(TensorProto.DataType.Name(tensor.data_type), 8 * dtype_of(tensor.data_type).itemsize)
    return (math.prod(tensor.dims) * bits + 7) // 8


def as_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def cast(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Change the float type. Finite values stay finite, as masks made of the lowest float need."""
    if dtype.itemsize < array.dtype.itemsize:
        limit = float(ml_dtypes.finfo(dtype).max)
        array = np.where(np.isinf(array), array, np.clip(array, -limit, limit))
    return array.astype(dtype, copy=False)


class Weights:
    """This table says where the bytes of lazy tensors are. A lazy tensor's external-data location is its index.

    The table remembers the stored type, so changing a lazy tensor's float type converts it whenever it is read.
    """

    def __init__(self) -> None:
        self._entries: list[tuple[Reader, int]] = []
        self._read_whole = lru_cache(maxsize=_RECENT)(lambda reader: reader())

    def defer(self, tensor: TensorProto, reader: Reader) -> None:
        """Make `tensor` lazy."""
        _clear(tensor)
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=str(len(self._entries)))
        self._entries.append((reader, tensor.data_type))

    def array(self, tensor: TensorProto) -> np.ndarray:
        """Return the values of any tensor, lazy or not."""
        if not is_lazy(tensor):
            return numpy_helper.to_array(tensor)
        reader, stored_type = self._entries[int(tensor.external_data[0].value)]
        if TensorProto.DataType.Name(stored_type) in _PACKED_BITS:
            return numpy_helper.to_array(TensorProto(dims=tensor.dims, data_type=stored_type, raw_data=bytes(reader())))
        return cast(reader().view(dtype_of(stored_type)).reshape(tensor.dims), dtype_of(tensor.data_type))

    def stored_type(self, tensor: TensorProto) -> int:
        """Return the type in which a lazy tensor is read with no conversion."""
        return self._entries[int(tensor.external_data[0].value)][1]

    def entry(self, tensor: TensorProto, index: int) -> np.ndarray:
        """Return the values at one index of a tensor's first axis. From a file, only those are read."""
        if not is_lazy(tensor):
            return numpy_helper.to_array(tensor)[index]
        reader, stored_type = self._entries[int(tensor.external_data[0].value)]
        size = math.prod(tensor.dims[1:]) * dtype_of(stored_type).itemsize
        if isinstance(reader, PartReader):
            data = reader.read(index * size, size)
        else:
            data = self._read_whole(reader)[index * size : (index + 1) * size]
        return cast(data.view(dtype_of(stored_type)).reshape(tensor.dims[1:]), dtype_of(tensor.data_type))

    def pieces(self, tensor: TensorProto) -> Iterator[np.ndarray]:
        """Yield a lazy tensor's bytes as a file holds them: a stack of matrices one at a time, and any other whole."""
        reader, _ = self._entries[int(tensor.external_data[0].value)]
        is_stack = len(tensor.dims) == 3 and tensor.dims[0] <= _MOST_PIECES and isinstance(reader, PartReader)
        if is_stack and tensor.data_type in (*FLOATS, TensorProto.INT8):
            yield from (as_bytes(self.entry(tensor, index)) for index in range(tensor.dims[0]))
        else:
            yield self.raw(tensor)

    def raw(self, tensor: TensorProto) -> np.ndarray:
        """Return a lazy tensor's bytes as a file holds them."""
        reader, stored_type = self._entries[int(tensor.external_data[0].value)]
        return reader() if stored_type == tensor.data_type else as_bytes(self.array(tensor))

    def embed(self, tensor: TensorProto) -> None:
        """Make a lazy tensor an ordinary one."""
        data = self.raw(tensor).tobytes()
        _clear(tensor)
        tensor.raw_data = data

    def embed_nested(self, proto: ModelProto) -> None:
        """Make every lazy tensor an ordinary one, but for the top graph's initializers."""
        for tensor in filter(is_lazy, list(all_tensors(proto))[len(proto.graph.initializer) :]):  # those come first
            self.embed(tensor)

    def computed(
        self, name: str, dims: Sequence[int], element_type: int, read: Callable[[], np.ndarray]
    ) -> TensorProto:
        """Return a new tensor. A large one is computed whenever it is read, so no copy waits in memory or on disk."""
        return self._new(name, dims, element_type, lambda: as_bytes(read()))

    def stacked(
        self, name: str, dims: Sequence[int], element_type: int, read: Callable[[int], np.ndarray]
    ) -> TensorProto:
        """Return a new tensor like `computed`, of which `read` gives the entry at each index of the first axis."""
        size = math.prod(dims[1:]) * dtype_of(element_type).itemsize

        def read_entries(start: int, length: int) -> np.ndarray:
            data = np.empty(length, np.uint8)
            for at in range(0, length, size or 1):
                data[at : at + size] = as_bytes(read((start + at) // size))
            return data

        return self._new(name, dims, element_type, PartReader(read_entries, dims[0] * size))

    def _new(self, name: str, dims: Sequence[int], element_type: int, reader: Reader) -> TensorProto:
        tensor = TensorProto(name=name, dims=dims, data_type=element_type)
        self.defer(tensor, reader)
        if byte_size(tensor) < LARGE:
            self.embed(tensor)
        return tensor

    def tensor(self, name: str, array: np.ndarray, keep: Callable[[np.ndarray], Reader]) -> TensorProto:
        """Return a new tensor. If it is large, its bytes go to `keep`."""
        if array.nbytes < LARGE:
            return numpy_helper.from_array(array, name)
        tensor = TensorProto(name=name, dims=array.shape, data_type=helper.np_dtype_to_tensor_dtype(array.dtype))
        packed = TensorProto.DataType.Name(tensor.data_type) in _PACKED_BITS
        data = np.frombuffer(numpy_helper.from_array(array).raw_data, np.uint8) if packed else as_bytes(array)
        self.defer(tensor, keep(data))
        return tensor


def _clear(tensor: TensorProto) -> None:
    for field in (*_DATA_FIELDS, "data_location"):
        tensor.ClearField(field)


def copied(proto: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(proto)
    return copy


@dataclass(frozen=True)
class Model:
    """Steps never change a Model: they return a new one that shares its `weights`."""

    proto: ModelProto
    weights: Weights
    name: str
    """What messages call it."""
    files: tuple[Path, ...] = ()
    """The model file, then its external data. Empty for a model given in memory."""
    withheld: tuple[TensorProto, ...] = ()
    """The defaults of inputs that a feed may set. They stay out of `proto`, where passes would fold them."""

    @property
    def inputs(self) -> list[ValueInfoProto]:
        """The inputs that must be fed. Initializers that are also listed as inputs are left out."""
        stored = set(stored_names(self.proto.graph))
        return [value for value in self.proto.graph.input if value.name not in stored]

    @property
    def defaults(self) -> list[tuple[ValueInfoProto, Callable[[], np.ndarray]]]:
        """The inputs that a feed may leave out, each with the function that reads its default."""
        if self.proto.ir_version < 4:  # which lists every initializer as an input, and lets no feed set one
            return []
        stored = {tensor.name: tensor for tensor in self.proto.graph.initializer}
        return [(v, partial(self.weights.array, stored[v.name])) for v in self.proto.graph.input if v.name in stored]

    @property
    def size(self) -> int:
        """Bytes of graph and weights together."""
        return self.proto.ByteSize() + sum(byte_size(tensor) for tensor in all_tensors(self.proto) if is_lazy(tensor))

    @property
    def size_on_disk(self) -> int:
        """Of the files that it was read from, or `size` if it has none."""
        return sum(file.stat().st_size for file in self.files) or self.size

    def copy(self) -> "Model":
        """Return a model whose graph may be edited."""
        return replace(self, proto=copied(self.proto))

    def complete(self) -> "Model":
        """Return a copy in the form that users get: its withheld defaults and its bodies' weights are back in place."""
        model = replace(self.copy(), withheld=())
        model.proto.graph.initializer.extend(self.withheld)
        return_weights(model.proto.graph)
        return model

    def to_proto(self) -> ModelProto:
        """Return an ordinary model, with every weight read into memory."""
        proto = self.complete().proto
        for tensor in filter(is_lazy, all_tensors(proto)):
            self.weights.embed(tensor)
        return proto


def hollow(proto: ModelProto) -> ModelProto:
    """Return a copy whose lazy top-level initializers are inputs, since ONNX's tools would look for their data."""
    proto = copied(proto)
    graph = proto.graph
    lazy = {t.name: helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in graph.initializer if is_lazy(t)}
    assign(graph.input, [*(value for value in graph.input if value.name not in lazy), *lazy.values()])
    drop(graph.initializer, lazy)
    drop(graph.value_info, lazy)
    return proto
