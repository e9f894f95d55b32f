"""Running an engine in one context. Shapes that repeat are replayed as a CUDA graph, which costs no host time."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from mixq_onnx.plugins.launch import disk_cache
from mixq_onnx.plugins.launch.driver import Buffer, Graph, Stream, current_gpu
from mixq_onnx.plugins.tensorrt import library
from mixq_onnx.support.errors import MixQError


class GraphedEngine:
    def __init__(self, engine: Any, owner: object = None) -> None:
        self._owner, self._engine, self._stream = owner, engine, Stream()  # the runtime must outlive the engine
        self._cache = None
        if library.is_rtx():  # It compiles its kernels when a context first runs, and keeps them only in this cache.
            self._config = engine.create_runtime_config()
            self._cache = self._config.create_runtime_cache()
            if stored := disk_cache.read(_cache_name()):
                self._cache.deserialize(stored)
            self._config.set_runtime_cache(self._cache)
            self._context = engine.create_execution_context(self._config)
        else:
            self._context = engine.create_execution_context()
        if self._context is None:
            raise _failure("make a context")
        self._bound: tuple[dict, dict] | None = None
        self._on_host: dict[str, np.ndarray] = {}
        self._tensors: dict[str, tuple[Buffer, tuple[int, ...], np.dtype]] = {}
        self._graph: Graph | None = None
        self._repeats = 0

    def run(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        shapes = {name: array.shape for name, array in feed.items()}
        sizes = {name: array.tolist() for name, array in feed.items() if self._engine.is_shape_inference_io(name)}
        if (shapes, sizes) != self._bound:
            self._bind(shapes, sizes)
        for name in feed.keys() - sizes.keys():
            buffer, _, dtype = self._tensors[name]
            buffer.write(feed[name].astype(dtype, copy=False))
        self._repeats += 1
        if self._repeats == 2:  # the first run finishes TensorRT's own setup, which can't be captured
            self._capture()
        if self._graph:
            self._graph.replay()
        else:
            self._enqueue()
        self._stream.synchronize()
        outputs = {name: tensor for name, tensor in self._tensors.items() if name not in feed}
        return {name: buffer.read(shape, dtype) for name, (buffer, shape, dtype) in outputs.items()}

    def save_cache(self) -> None:
        """Keep the kernels that TensorRT-RTX has compiled, for the next process."""
        if self._cache is not None:
            disk_cache.write(_cache_name(), bytes(self._cache.serialize()))

    def _bind(self, shapes: dict[str, tuple[int, ...]], sizes: dict[str, Any]) -> None:
        """A graph holds the context's state, so new shapes end it. `sizes` has the values of the shape tensors."""
        engine, context = self._engine, self._context
        self._bound, self._graph, self._repeats, self._tensors = None, None, 0, {}
        for name, shape in shapes.items():
            if not context.set_input_shape(name, shape):
                raise _failure(f"take the shape {shape} for '{name}'")
        self._on_host = {name: np.array(sizes[name], _numpy_type(engine.get_tensor_dtype(name))) for name in sizes}
        for name, array in self._on_host.items():  # TensorRT reads these to work out the outputs' shapes.
            context.set_tensor_address(name, array.ctypes.data)
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            if name in sizes:
                continue
            shape, dtype = tuple(context.get_tensor_shape(name)), _numpy_type(engine.get_tensor_dtype(name))
            if engine.is_shape_inference_io(name) or min(shape, default=0) < 0:
                raise MixQError(f"'{name}' is a shape or has one that depends on data; use `polygraphy run --trt`")
            self._tensors[name] = Buffer(math.prod(shape) * dtype.itemsize), shape, dtype
            context.set_tensor_address(name, self._tensors[name][0].address)
        self._bound = shapes, sizes

    def _enqueue(self) -> None:
        if not self._context.execute_async_v3(self._stream.handle):
            raise _failure("run the engine")

    def _capture(self) -> None:
        try:
            self._graph = Graph(self._stream, self._enqueue)
        except MixQError as error:  # as with loops, or shapes inside that depend on data
            logging.getLogger("mixq_onnx").warning("Running without a CUDA graph: %s", error)


def _cache_name() -> str:
    return f"tensorrt-rtx/{library.module().__version__}-sm_{current_gpu().capability}"


def _numpy_type(kind: Any) -> np.dtype:
    return np.dtype(ml_dtypes.bfloat16 if kind.name == "BF16" else library.module().nptype(kind))


def _failure(action: str) -> MixQError:
    return MixQError(f"TensorRT can't {action}: {' '.join(library.log().errors[-3:])}")
