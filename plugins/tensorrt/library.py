"""Finding the installed TensorRT, and registering the MixQ plugins with it."""

import ctypes
import logging
import mmap
import re
import sys
from collections.abc import Iterable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from onnx import TensorProto
from polygraphy import config

from mixq_onnx.ops import Op, every_op, known_op, op_of
from mixq_onnx.plugins.launch.targets import Targets
from mixq_onnx.plugins.launch.toolchain import alias_library
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import StrPath, naming

_RTX = "tensorrt_rtx"
_TYPE_NAMES: dict[int, str] = {
    TensorProto.FLOAT: "FLOAT",
    TensorProto.FLOAT16: "HALF",
    TensorProto.BFLOAT16: "BF16",
    TensorProto.INT8: "INT8",
    TensorProto.INT32: "INT32",
    TensorProto.INT64: "INT64",
    TensorProto.FLOAT8E4M3FN: "FP8",
}

DEFAULT_TARGETS = Targets(without_gpu=(80, 89, 120, 121))
"""Only TensorRT-RTX builds without a GPU, and these are the ones that it runs on."""


@cache
def module() -> Any:
    """TensorRT, else TensorRT-RTX, else the lean runtime. POLYGRAPHY_USE_TENSORRT_RTX=1 asks for TensorRT-RTX."""
    names = (_RTX,) if config.USE_TENSORRT_RTX else ("tensorrt", _RTX, "tensorrt_lean", "tensorrt_lean_bindings")
    name = next(filter(find_spec, names), None)
    if name is None:
        raise MixQError(f"{names[0]} is not installed: install mixq-onnx with its `tensorrt` or `rtx` extra")
    try:
        return import_module(name)
    except ImportError as error:
        raise MixQError(f"{name} is installed but can't be loaded: {error}") from error


def is_rtx() -> bool:
    return bool(module().__name__ == _RTX)


def data_type(onnx_type: int) -> Any:
    """Return TensorRT's name for one of the types that MixQ nodes take."""
    return getattr(module().DataType, _TYPE_NAMES[onnx_type])


def load_plugins(*files: StrPath) -> Any:
    """Register the plugins that these engines or quantized models use, and return the installed TensorRT.

    This must happen before TensorRT loads or parses them. With no file it registers every plugin that there can be.
    """
    return register_plugins({known_op(name) for file in files for name in op_types_in(file)} if files else every_op())


def register_plugins(ops: Iterable[Op]) -> Any:
    """Register the plugins of these ops, and return the installed TensorRT."""
    trt = module()
    from mixq_onnx.plugins.tensorrt.plugin import register

    if is_rtx() and sys.platform == "linux":
        _alias_rtx_library(trt.__version__.split(".")[0])
    for op in ops:
        if op.is_plugin:
            register(op)
    return trt


def op_types_in(file: StrPath) -> set[str]:
    """Return the MixQ op types in an engine or an ONNX file. Both spell them in plain text."""
    with naming(file, "read"), open(file, "rb") as stream:
        if not stream.peek(1):
            raise MixQError(f"{file} is empty")
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return set(filter(op_of, (word.decode() for word in re.findall(rb"MixQ\w+", content))))


@cache
def log() -> Any:
    """The one logger that TensorRT allows a process. It keeps errors for our messages, and passes warnings on."""
    trt = module()

    class Log(trt.ILogger):  # type: ignore[name-defined]
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                self.errors.append(message)
            elif severity == trt.ILogger.Severity.WARNING:
                logging.getLogger("mixq_onnx").info("TensorRT: %s", message)

    return Log()


@cache
def _alias_rtx_library(major: str) -> None:
    """Give TensorRT-RTX's library the name by which its parser opens it.

    The parser opens libtensorrt_rtx.so at the first plugin node and aborts the process if it can't, but the wheel has
    only libtensorrt_rtx.so.1.
    """
    name = "libtensorrt_rtx.so"
    real = f"{name}.{major}"
    try:
        ctypes.CDLL(str(alias_library(name, real)))
    except OSError as error:
        raise MixQError(f"TensorRT-RTX needs a link {name} to {real} on the library path: {error}") from error
