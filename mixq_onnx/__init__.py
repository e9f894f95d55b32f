"""Mixed-precision quantization of ONNX transformers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mixq_onnx.support.errors import BudgetError, MixQError
from mixq_onnx.support.version import VERSION

if TYPE_CHECKING:
    from mixq_onnx.building import build as build
    from mixq_onnx.comparison.api import compare as compare
    from mixq_onnx.comparison.result import Comparison as Comparison
    from mixq_onnx.execution.cuda import session as session
    from mixq_onnx.execution.cuda import session_options as session_options
    from mixq_onnx.execution.folder import ModelFolder as ModelFolder
    from mixq_onnx.execution.native_export import export_native as export_native
    from mixq_onnx.folders import quantize as quantize
    from mixq_onnx.plugins.tensorrt.builder import Engine as Engine
    from mixq_onnx.plugins.tensorrt.library import load_plugins as load_plugins
    from mixq_onnx.result import Quantization as Quantization

__version__ = VERSION

# Each public name and its module, imported on first use so that the command starts fast.
_PUBLIC = {
    "Engine": "mixq_onnx.plugins.tensorrt.builder",
    "ModelFolder": "mixq_onnx.execution.folder",
    "build": "mixq_onnx.building",
    "Comparison": "mixq_onnx.comparison.result",
    "compare": "mixq_onnx.comparison.api",
    "export_native": "mixq_onnx.execution.native_export",
    "load_plugins": "mixq_onnx.plugins.tensorrt.library",
    "Quantization": "mixq_onnx.result",
    "quantize": "mixq_onnx.folders",
    "session": "mixq_onnx.execution.cuda",
    "session_options": "mixq_onnx.execution.cuda",
}
__all__ = ["BudgetError", "MixQError", *_PUBLIC]


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_PUBLIC[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
