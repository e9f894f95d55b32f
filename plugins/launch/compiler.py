"""Compiling kernels with NVRTC for a named architecture, which needs no GPU."""

import ctypes
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

from mixq_onnx.plugins.launch import disk_cache
from mixq_onnx.plugins.launch.source import Source, kernel_files
from mixq_onnx.support.errors import MixQError

HOPPER = 90
_OLDEST, OLDEST_WITH_FP8, NEWEST = 80, 89, 121
MACHINE_CODE = (_OLDEST, 87, 88, OLDEST_WITH_FP8, HOPPER, 100, 103, 110, 120, NEWEST)
"""The architectures that get machine code: those that NVRTC knows, less sm_86, which runs the code of sm_80."""
PTX, PTX_WITH_FP8 = 1080, 1089
"""The architectures whose kernels are PTX, which the driver compiles for whatever GPU it has."""
_PTX_OLDEST = {PTX: _OLDEST, PTX_WITH_FP8: OLDEST_WITH_FP8}
_NO_LIMIT = 9999


def architecture_for(capability: int) -> int:
    """Return what is compiled for a GPU of this compute capability."""
    if capability in MACHINE_CODE or capability < _OLDEST:
        return capability
    return _OLDEST if capability == 86 else PTX if capability < OLDEST_WITH_FP8 else PTX_WITH_FP8


def portable_architecture(capability: int, needs_fp8: bool) -> int:
    """Return what is compiled to run the kernels of Ampere and Ada on a GPU. On Hopper that is their PTX."""
    if capability != HOPPER:
        return architecture_for(capability)
    return PTX_WITH_FP8 if needs_fp8 else PTX


def capabilities_of(architecture: int) -> tuple[int, int]:
    """Return the lowest and the highest compute capability that an architecture's kernels serve.

    Code for sm_80 serves sm_86, but not Jetson's sm_87: Tegra is left out of CUDA's binary compatibility.
    """
    if architecture in _PTX_OLDEST:
        return _PTX_OLDEST[architecture], _NO_LIMIT
    return architecture, 86 if architecture == _OLDEST else architecture


def check_support(architecture: int, needs_fp8: bool) -> None:
    """Refuse a GPU that is too old for a node."""
    if architecture < _OLDEST:
        raise MixQError(f"the MixQ kernels need sm_{_OLDEST} (Ampere) or later, not sm_{architecture}")
    if needs_fp8 and architecture < OLDEST_WITH_FP8:
        raise MixQError(
            f"FP8 layers need sm_{OLDEST_WITH_FP8} (Ada) or later, and sm_{architecture} has no FP8 tensor cores; "
            "quantize with --scheme w8a8 instead"
        )


def compiled(source: Source, architecture: int) -> bytes:
    """Return the cubin or the PTX, from the cache on disk if it is there."""
    name = f"kernels/{source.digest(architecture)}-{'.'.join(map(str, _nvrtc().nvrtcVersion()[1:]))}"
    return disk_cache.cached(name, lambda: compile_with_log(source, architecture)[0])


def compile_all(sources: Iterable[Source], architecture: int) -> dict[str, bytes]:
    """Compile in parallel, and return each cubin or PTX by its source's digest."""
    unique = list(dict.fromkeys(sources))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        cubins = pool.map(lambda source: compiled(source, architecture), unique)
        return {source.digest(architecture): cubin for source, cubin in zip(unique, cubins, strict=True)}


def compile_with_log(source: Source, architecture: int) -> tuple[bytes, str]:
    """Return the cubin or the PTX, and a log that has each kernel's registers and spills."""
    nvrtc, headers = _nvrtc(), kernel_files()
    names = [name.encode() for name in headers]
    _, program = nvrtc.nvrtcCreateProgram(source.text().encode(), b"mixq.cu", len(names), [*headers.values()], names)
    try:
        target = _target_name(architecture)
        # NVRTC's own cache would only repeat ours, and gives no log.
        options = [f"-arch={target}".encode(), b"-std=c++17", b"--ptxas-options=-v", b"--no-cache"]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog, program).rstrip(b"\0").decode()
        if status:
            raise MixQError(f"can't compile {source.file} for {target}:\n{log}")
        if architecture in _PTX_OLDEST:
            return _read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX, program), log
        return _read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN, program), log
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _target_name(architecture: int) -> str:
    """Return NVRTC's name for an architecture."""
    if architecture in _PTX_OLDEST:
        return f"compute_{_PTX_OLDEST[architecture]}"
    return "sm_90a" if architecture == HOPPER else f"sm_{architecture}"


def _read(get_size: Any, get: Any, program: Any) -> bytes:
    buffer = bytearray(get_size(program)[1])
    if (status := get(program, buffer)[0]) != 0:
        raise MixQError(f"NVRTC failed: {status.name}")
    return bytes(buffer)


@cache
def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc
        from cuda.pathfinder import load_nvidia_dynamic_lib

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise MixQError(f"compiling kernels needs NVRTC: install mixq-onnx with its `cuda` extra ({error})") from error
    # pip's NVRTC can't find its second half. cuda-bindings loads that too, unless ONNX Runtime loaded NVRTC first.
    for builtins in Path(load_nvidia_dynamic_lib("nvrtc").abs_path).parent.glob("libnvrtc-builtins.so.13.*"):
        ctypes.CDLL(str(builtins))
    return nvrtc
