"""Running an engine through one CUDA graph for each input shape, which takes the plugins' host time away."""

import logging
import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np

from mixq_onnx.errors import MixQError
from mixq_onnx.plugins.launch.driver import Buffer, Graph, Stream
from mixq_onnx.plugins.tensorrt import library

_KEPT_SHAPES = 4  # each has a context of its own, since a graph holds that context's state and memory

Signature = tuple[tuple[str, tuple[int, ...]], ...]


class GraphedEngine:
    def __init__(self, engine: Any, owner: object = None) -> None:
        self._owner, stream = owner, Stream()  # the runtime must outlive the engine
        self._for_shapes = lru_cache(_KEPT_SHAPES)(lambda signature: _Execution(engine, signature, stream))

    def run(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return self._for_shapes(tuple((name, array.shape) for name, array in feed.items())).run(feed)


class _Execution:
    def __init__(self, engine: Any, signature: Signature, stream: Stream) -> None:
        self._context, self._stream = engine.create_execution_context(), stream
        self._graph: Graph | None = None
        self._runs = 0
        if self._context is None:
            raise _failure("make a context")
        for name, shape in signature:
            if not self._context.set_input_shape(name, shape):
                raise _failure(f"take the shape {shape} for '{name}'")
        self._tensors: dict[str, tuple[Buffer, tuple[int, ...], np.dtype]] = {}
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            shape, dtype = tuple(self._context.get_tensor_shape(name)), _numpy_type(engine.get_tensor_dtype(name))
            if engine.is_shape_inference_io(name) or min(shape, default=0) < 0:
                raise MixQError(f"'{name}' sets a shape or has one that depends on data; use `polygraphy run --trt`")
            self._tensors[name] = Buffer(math.prod(shape) * dtype.itemsize), shape, dtype
            self._context.set_tensor_address(name, self._tensors[name][0].address)

    def run(self, feed: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        for name, array in feed.items():
            buffer, _, dtype = self._tensors[name]
            buffer.write(array.astype(dtype, copy=False))
        self._runs += 1
        if self._runs == 2:  # the first run finishes TensorRT's own setup, which can't be captured
            self._capture()
        if self._graph:
            self._graph.replay()
        else:
            self._enqueue()
        self._stream.synchronize()
        outputs = {name: tensor for name, tensor in self._tensors.items() if name not in feed}
        return {name: buffer.read(shape, dtype) for name, (buffer, shape, dtype) in outputs.items()}

    def _enqueue(self) -> None:
        if not self._context.execute_async_v3(self._stream.handle):
            raise _failure("run the engine")

    def _capture(self) -> None:
        try:
            self._graph = Graph(self._stream, self._enqueue)
        except MixQError as error:  # as with loops, or shapes inside that depend on data
            logging.getLogger("mixq_onnx").warning("Running without a CUDA graph: %s", error)


def _numpy_type(kind: Any) -> np.dtype:
    return np.dtype(ml_dtypes.bfloat16 if kind.name == "BF16" else library.module().nptype(kind))


def _failure(action: str) -> MixQError:
    return MixQError(f"TensorRT can't {action}: {' '.join(library.log().errors[-3:])}")
