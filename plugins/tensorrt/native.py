"""The library of the C++ plugin, which is compiled against the user's own TensorRT headers."""

import hashlib
import logging
import os
import platform
import re
import sys
from pathlib import Path
from typing import NamedTuple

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


class _Release(NamedTuple):
    """A release of TensorRT, or with a major version below 10, of TensorRT-RTX. release.h is its twin in C++."""

    major: int
    minor: int

    @property
    def interface(self) -> int:
        """The major version of TensorRT whose classes this release has."""
        return self.major if self.major >= 10 else 10 if self < (1, 5) else 11

    def __str__(self) -> str:
        return f"TensorRT{'' if self.major >= 10 else '-RTX'} {self.major}.{self.minor}"


def find_headers(named: StrPath | None = None, installed: str | None = None) -> dict[str, bytes] | None:
    """Return the headers that the plugin includes, by name, or None if this machine has none.

    `installed` is the version of the library that they must suit. Named headers that don't are an error, and those of
    the system are passed over with a warning.
    """
    if named := named or os.environ.get(VARIABLE):
        folders = [*filter(_has_headers, (Path(named), Path(named, "include")))]
        if not folders:
            raise MixQError(f"{named} has no NvInferRuntime.h of TensorRT 10 or later; name its `include` folder")
    else:
        folders = [*filter(_has_headers, map(Path, _SYSTEM_FOLDERS))] if sys.platform == "linux" else []
    for folder in folders:
        headers = {file.name: file.read_bytes() for file in sorted(folder.glob("Nv*.h"))}
        if not (fault := installed and _mismatch(folder, headers, installed)):
            return {"cuda_runtime_api.h": _CUDA_TYPES} | headers
        if named:
            raise MixQError(fault)
        logging.getLogger("mixq_onnx").warning("Not used for the C++ plugin: %s", fault)
    return None


def _mismatch(folder: Path, headers: dict[str, bytes], installed: str) -> str | None:
    """Return why the headers don't suit the installed library, or None if they do."""
    macros = dict(re.findall(rb"^\s*#\s*define\s+(\w+)[ \t]+(\w+)", headers.get("NvInferVersion.h", b""), re.MULTILINE))
    values = [macros.get(name, b"") for name in (b"NV_TENSORRT_MAJOR", b"NV_TENSORRT_MINOR")]
    numbers = [macros.get(value, value) for value in values]  # Later releases define them through other macros.
    if not all(number.isdigit() for number in numbers):
        return f"{folder} has no NvInferVersion.h that states TensorRT's version"
    ours, theirs = _Release(*map(int, numbers)), _Release(*map(int, installed.split(".")[:2]))
    if ours.interface == theirs.interface:
        return None
    return (
        f"{folder} has the headers of {ours}, but {theirs} is installed; "
        f"name those of TensorRT {theirs.interface} with --tensorrt-include"
    )


def _has_headers(folder: Path) -> bool:
    header = folder / "NvInferRuntime.h"
    return header.is_file() and b"IPluginV3OneRuntime" in header.read_bytes()


def plugin_library(choices: Choices, headers: dict[str, bytes]) -> tuple[Path, str]:
    """Return the library for these nodes, and the namespace of its plugins.

    The namespace is a digest of the kernels, so that the libraries of several engines can share a process.
    """
    namespace = f"{NAMESPACE}-{hashlib.sha256(bundle(choices)).hexdigest()[:16]}"
    source = PLUGINS / "tensorrt" / "plugin.cc"
    return shared_library(source, bundle(choices, namespace), headers=headers, unloadable=True), namespace
