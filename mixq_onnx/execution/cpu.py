"""Opening ONNX Runtime sessions that compute what the model says."""

import ctypes
import io
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnx import ModelProto, TensorProto, helper
from onnx.defs import onnx_opset_version
from onnxruntime.capi import onnxruntime_pybind11_state as native

from mixq_onnx.graph.functions import define_ops
from mixq_onnx.graph.load import ModelSource, load_model
from mixq_onnx.graph.model import Model, dtype_of, hollow, is_lazy
from mixq_onnx.graph.opset import convert_opset
from mixq_onnx.graph.prepare import fill_bodies, prepare
from mixq_onnx.graph.rounding import round_bf16, round_fp16
from mixq_onnx.graph.walk import opset_of, reads
from mixq_onnx.passes.normalize.expand import for_cpu
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import StrPath

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
_OLD_OPSET = 21  # every supported release runs it
_op_libraries: ContextVar[Sequence[Path]] = ContextVar("op_libraries", default=())

# The runtime's exceptions share no base class but Exception.
_FAILURES: tuple[type[Exception], ...] = (
    RuntimeError,
    *(e for e in vars(native).values() if isinstance(e, type) and issubclass(e, Exception)),
)


@contextmanager
def runtime_errors(what: str) -> Iterator[None]:
    """Report a failure of ONNX Runtime as "WHAT: its message"."""
    try:
        yield
    except _FAILURES as error:
        unknown_op = "is not a registered function/op" in str(error)
        cure = ". If the op is your own, name its library with --op-library." if unknown_op else ""
        raise MixQError(f"{what}: {str(error).strip()}{cure}") from error


def session_options() -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # failures arrive as exceptions
    # Higher levels fuse DequantizeLinear and MatMul into a kernel that also quantizes the activations.
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    # Idle threads would spin while NumPy or another session needs the cores.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return options


@contextmanager
def using_op_libraries(paths: StrPath | Sequence[StrPath]) -> Iterator[None]:
    """Give the user's own op libraries to every session that is opened inside the block."""
    files = [Path(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    for file in files:
        if not file.is_file():
            raise MixQError(f"--op-library {file}: no such file")
        register_library(session_options(), file)
    token = _op_libraries.set(files)
    try:
        yield
    finally:
        _op_libraries.reset(token)


def register_library(options: ort.SessionOptions, library: Path) -> None:
    with runtime_errors(f"ONNX Runtime can't load {library}"):
        options.register_custom_ops_library(str(library.absolute()))


def register_users_libraries(options: ort.SessionOptions) -> None:
    for library in _op_libraries.get():
        register_library(options, library)


def create_session(model: bytes | str, options: ort.SessionOptions, provider: str) -> ort.InferenceSession:
    register_users_libraries(options)
    providers = [(CUDA, {"use_tf32": "0"}), CPU] if provider == CUDA else [CPU]
    return ort.InferenceSession(model, options, providers=providers, enable_fallback=0)


def open_session(source: ModelSource | Model) -> ort.InferenceSession:
    """Open a whole model on the CPU, so that every 16-bit value is rounded to its type, to infinity if it overflows.

    ONNX Runtime takes no bf16 from NumPy, so such inputs and outputs become fp32.
    """
    model, weights = _with_weights_apart(source)
    options = session_options()
    with runtime_errors(f"ONNX Runtime can't load {model.name}"):
        if weights:
            options.add_external_initializers(list(weights), list(weights.values()))
        return create_session(model.proto.SerializeToString(), options, CPU)


def open_unweighted(source: ModelSource | Model) -> tuple[ort.InferenceSession, dict[str, ort.OrtValue]]:
    """Open a model likewise, and return its weights as more inputs for each run.

    Its runs are slower. But the weights are in memory once, where `open_session` needs room for them 2.5 times.
    """
    model, weights = _with_weights_apart(source)
    with runtime_errors(f"ONNX Runtime can't load {model.name}"):
        return create_session(hollow(model.proto).SerializeToString(), session_options(), CPU), weights


def _with_weights_apart(source: ModelSource | Model) -> tuple[Model, dict[str, ort.OrtValue]]:
    """Return the model as the CPU provider runs it, and the values of the initializers that it doesn't hold."""
    model = source if isinstance(source, Model) else load_model(source)
    model = round_fp16(runnable(round_bf16(for_cpu(prepare(model)))))
    fill_bodies(model)
    graph, weights = model.proto.graph, {}
    used = {name for node in graph.node for name in reads(node)} | {value.name for value in graph.output}
    for tensor in filter(is_lazy, graph.initializer):
        if can_feed(tensor) and tensor.name in used:  # ONNX Runtime drops the others, and then refuses their values.
            weights[tensor.name] = ort.OrtValue.ortvalue_from_numpy(model.weights.array(tensor))
        else:
            model.weights.embed(tensor)
    return model, weights


def runnable(model: Model) -> Model:
    """A copy of a prepared model in versions that ONNX Runtime knows. Its releases trail those of onnx."""
    opset = _newest_opset()
    if opset_of(model.proto) > opset:
        purpose = f"the newest that onnxruntime {ort.__version__} runs; upgrade that, or export at opset {opset}"
        model = convert_opset(model, opset, purpose)
        define_ops(model.proto)
    else:
        model = model.copy()
    model.proto.ir_version = min(model.proto.ir_version, _probe(opset).ir_version)
    return model


def can_feed(tensor: TensorProto) -> bool:
    """Whether ONNX Runtime takes this tensor as a NumPy array, which it doesn't for the types of ml_dtypes."""
    return dtype_of(tensor.data_type).isbuiltin == 1


@cache
def best_provider() -> str:
    """CUDA where it works. The GPU wheel lists that provider on any machine, so it has to be tried."""
    if CUDA not in ort.get_available_providers() or not has_driver():
        return CPU
    if missing_libraries():
        return CPU
    ort.set_default_logger_severity(4)
    try:
        session = create_session(_probe(_OLD_OPSET).SerializeToString(), session_options(), CUDA)
        session.run(None, {"x": np.ones((2, 2), np.float32)})
        return str(session.get_providers()[0])
    except _FAILURES:
        return CPU
    finally:
        ort.set_default_logger_severity(2)


@cache
def missing_libraries() -> tuple[str, ...]:
    """Load the libraries of the CUDA provider, which doesn't find pip's by itself, and name those that are missing."""
    with redirect_stdout(io.StringIO()) as printed:
        ort.preload_dlls()
    return tuple(re.findall(r"^Failed to load ([\w.]+): ", printed.getvalue(), re.MULTILINE))


def has_driver() -> bool:
    try:
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return True


@cache
def _newest_opset() -> int:
    for opset in range(onnx_opset_version(), _OLD_OPSET, -1):
        with suppress(*_FAILURES):
            create_session(_probe(opset).SerializeToString(), session_options(), CPU)
            return opset
    return _OLD_OPSET


def _probe(opset: int) -> ModelProto:
    """On the GPU it takes both cuBLAS and cuDNN."""
    values = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [None, None]) for name in "xy"]
    nodes = [helper.make_node("MatMul", ["x", "x"], ["square"]), helper.make_node("ReduceMax", ["square"], ["y"])]
    graph = helper.make_graph(nodes, "probe", values[:1], values[1:])
    opsets = [helper.make_opsetid("", opset)]
    return ModelProto(ir_version=helper.find_min_ir_version_for(opsets), opset_import=opsets, graph=graph)
