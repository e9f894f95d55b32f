"""The library of the C++ plugin, which is compiled against the user's own TensorRT headers."""

import hashlib
import os
import platform
import sys
from pathlib import Path

from mixq_onnx.ops import NAMESPACE
from mixq_onnx.plugins.launch.table import Choices, bundle
from mixq_onnx.plugins.launch.toolchain import PLUGINS, shared_library
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import StrPath

VARIABLE = "MIXQ_TENSORRT_INCLUDE"
_SYSTEM_FOLDERS = (
    f"/usr/include/{platform.machine()}-linux-gnu",
    "/usr/include",
    "/usr/local/include",
    "/usr/local/tensorrt/include",
    "/opt/tensorrt/include",
)
# TensorRT's headers include CUDA's for these two types alone, so no toolkit is needed.
_CUDA_TYPES = b"typedef struct CUstream_st* cudaStream_t;\ntypedef struct CUevent_st* cudaEvent_t;\n"


def find_headers(named: StrPath | None = None) -> dict[str, bytes] | None:
    """Return the headers that the plugin includes, by name, or None if this machine has none."""
    if named := named or os.environ.get(VARIABLE):
        folder = next(filter(_has_headers, (Path(named), Path(named, "include"))), None)
        if folder is None:
            raise MixQError(f"{named} has no NvInferRuntime.h of TensorRT 10 or later; name its `include` folder")
    else:
        folder = next(filter(_has_headers, map(Path, _SYSTEM_FOLDERS)), None) if sys.platform == "linux" else None
    if folder is None:
        return None
    return {"cuda_runtime_api.h": _CUDA_TYPES} | {file.name: file.read_bytes() for file in sorted(folder.glob("Nv*.h"))}


def _has_headers(folder: Path) -> bool:
    header = folder / "NvInferRuntime.h"
    return header.is_file() and b"IPluginV3OneRuntime" in header.read_bytes()


def plugin_library(choices: Choices, headers: dict[str, bytes]) -> tuple[Path, str]:
    """Return the library for these nodes, and the namespace of its plugins.

    The namespace is a digest of the kernels, so that the libraries of several engines can share a process.
    """
    namespace = f"{NAMESPACE}-{hashlib.sha256(bundle(choices)).hexdigest()[:16]}"
    return shared_library(PLUGINS / "tensorrt" / "plugin.cc", bundle(choices, namespace), headers=headers), namespace
