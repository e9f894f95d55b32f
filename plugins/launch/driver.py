"""The CUDA driver, with every call checked."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from mixq_onnx.support.errors import MixQError

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise MixQError("the GPU kernels need cuda-bindings: install mixq-onnx with its `cuda` extra") from error

_OLDEST_DRIVER = 13_000  # CUDA 13.0, whose NVRTC compiles the kernels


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


def why_no_gpu() -> str | None:
    try:
        call(cu.cuInit, 0)
    except (MixQError, RuntimeError) as error:  # the second without a driver
        return f"no usable NVIDIA GPU ({str(error).splitlines()[0]}); check the driver with nvidia-smi"
    if (version := call(cu.cuDriverGetVersion)) < _OLDEST_DRIVER:
        cuda = f"{version // 1000}.{version % 1000 // 10}"
        return f"the NVIDIA driver is for CUDA {cuda}, and the MixQ kernels need CUDA 13: install driver 580 or later"
    return None


def current_gpu() -> Gpu:
    """Return the GPU of this thread's context. A thread with none gets the first, as from the CUDA runtime."""
    if reason := why_no_gpu():
        raise MixQError(reason)
    if not current_context():
        call(cu.cuCtxSetCurrent, call(cu.cuDevicePrimaryCtxRetain, call(cu.cuDeviceGet, 0)))
    return gpu_number(int(call(cu.cuCtxGetDevice)))


def current_context() -> int:
    return int(call(cu.cuCtxGetCurrent))


@cache
def gpu_number(number: int) -> Gpu:
    """Describe one of this machine's GPUs, without making a context on it."""
    if reason := why_no_gpu():
        raise MixQError(reason)
    if not 0 <= number < (count := call(cu.cuDeviceGetCount)):
        raise MixQError(f"there is no GPU number {number}: this process sees {count}, numbered from 0")
    device = call(cu.cuDeviceGet, number)
    major, minor, multiprocessors = (
        call(cu.cuDeviceGetAttribute, getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)
        for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "MULTIPROCESSOR_COUNT")
    )
    name = call(cu.cuDeviceGetName, 128, device).split(b"\0")[0].decode()
    return Gpu(name, 10 * major + minor, multiprocessors)


def used_bytes() -> int:
    """Return how much of the current GPU's memory is in use, by any process."""
    current_gpu()
    free, total = call(cu.cuMemGetInfo)
    return int(total - free)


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

    def read(self, shape: tuple[int, ...], dtype: np.dtype, offset: int = 0) -> np.ndarray:
        array = np.empty(shape, dtype)
        call(cu.cuMemcpyDtoH, array.ctypes.data, self.address + offset, array.nbytes)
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
