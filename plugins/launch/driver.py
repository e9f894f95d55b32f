"""The CUDA driver, with every call checked."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from mixq_onnx.errors import MixQError

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise MixQError("the GPU kernels need cuda-bindings: install mixq-onnx with its `kernels` extra") from error


def call(function: Callable[..., tuple], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status:
        raise MixQError(f"{function.__name__} failed: {status.name}")
    return results[0] if len(results) == 1 else results


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: int
    """90 for 9.0."""
    multiprocessors: int
    shared_bytes: int
    """The most that a block can have."""
    context: int


def why_no_gpu() -> str | None:
    try:
        call(cu.cuInit, 0)
    except (MixQError, RuntimeError) as error:  # the second without a driver
        return f"no usable NVIDIA GPU ({str(error).splitlines()[0]})"
    return None


def current_gpu() -> Gpu:
    """That of this thread's context. A thread with none gets the first GPU's, as it would from the CUDA runtime."""
    if reason := why_no_gpu():
        raise MixQError(reason)
    if not int(call(cu.cuCtxGetCurrent)):
        call(cu.cuCtxSetCurrent, call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, 0)))
    return _describe(call(cu.cuCtxGetId, call(cu.cuCtxGetCurrent)))


@cache
def _describe(context: int) -> Gpu:
    device = call(cu.cuCtxGetDevice)
    names = "COMPUTE_CAPABILITY_MAJOR COMPUTE_CAPABILITY_MINOR MULTIPROCESSOR_COUNT MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"
    major, minor, multiprocessors, shared_bytes = (
        call(cu.cuDeviceGetAttribute, getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
        for name in names.split()
    )
    name = call(cu.cuDeviceGetName, 128, device).split(b"\0")[0].decode()
    return Gpu(name, 10 * major + minor, multiprocessors, shared_bytes, context)


class Buffer:
    """Device memory, freed with this object. Copies are complete when they return."""

    def __init__(self, size: int) -> None:
        current_gpu()
        self.size = size
        self.address = int(call(cu.cuMemAlloc, max(size, 1)))
        weakref.finalize(self, cu.cuMemFree, self.address)

    @classmethod
    def of(cls, array: np.ndarray) -> "Buffer":
        buffer = cls(array.nbytes)
        buffer.write(array)
        return buffer

    def write(self, array: np.ndarray) -> None:
        array = np.ascontiguousarray(array)
        call(cu.cuMemcpyHtoD, self.address, array.ctypes.data, array.nbytes)
        call(cu.cuStreamSynchronize, 0)

    def fill(self, byte: int) -> None:
        call(cu.cuMemsetD8, self.address, byte, self.size)
        call(cu.cuStreamSynchronize, 0)

    def read(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        array = np.empty(shape, dtype)
        call(cu.cuMemcpyDtoH, array.ctypes.data, self.address, array.nbytes)
        return array


class Stream:
    def __init__(self) -> None:
        current_gpu()
        self.handle = int(call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        weakref.finalize(self, cu.cuStreamDestroy, self.handle)

    def synchronize(self) -> None:
        call(cu.cuStreamSynchronize, self.handle)


class Graph:
    """The work that `record` puts on a stream, captured to be replayed there."""

    def __init__(self, stream: Stream, record: Callable[[], object]) -> None:
        self._stream = stream
        call(cu.cuStreamBeginCapture, stream.handle, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            record()
        except BaseException:
            cu.cuStreamEndCapture(stream.handle)
            raise
        graph = call(cu.cuStreamEndCapture, stream.handle)
        self._ready = call(cu.cuGraphInstantiate, graph, 0)
        weakref.finalize(self, cu.cuGraphExecDestroy, self._ready)
        call(cu.cuGraphDestroy, graph)

    def replay(self) -> None:
        call(cu.cuGraphLaunch, self._ready, self._stream.handle)

    def microseconds(self) -> float:
        """Of one replay."""
        start, end = call(cu.cuEventCreate, 0), call(cu.cuEventCreate, 0)
        call(cu.cuEventRecord, start, self._stream.handle)
        self.replay()
        call(cu.cuEventRecord, end, self._stream.handle)
        call(cu.cuEventSynchronize, end)
        elapsed = call(cu.cuEventElapsedTime, start, end)
        call(cu.cuEventDestroy, start)
        call(cu.cuEventDestroy, end)
        return 1000 * float(elapsed)
