"""Sessions of ONNX Runtime's CUDA provider in which every MixQ node runs on its kernels."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort
from onnx import TensorProto, helper

from mixq_onnx.execution.cpu import (
    CPU,
    CUDA,
    missing_libraries,
    register_library,
    register_users_libraries,
    runnable,
    runtime_errors,
)
from mixq_onnx.execution.verification.loading import rewrite_checked
from mixq_onnx.graph.defaults import require_inputs, restore_defaults, settings
from mixq_onnx.graph.load import ModelSource, load_model
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.graph.recorded_shapes import drop_wrong_shapes
from mixq_onnx.graph.temporary import as_file
from mixq_onnx.graph.walk import all_graphs, all_nodes
from mixq_onnx.graph.widen import widen_interface
from mixq_onnx.ops import Op, every_op
from mixq_onnx.ops.builder import is_mixq
from mixq_onnx.ops.cached_attention import OPERANDS
from mixq_onnx.passes.order import plan_loading
from mixq_onnx.passes.runs import group_runs
from mixq_onnx.plugins.launch.attention_node import AttentionNode
from mixq_onnx.plugins.launch.cached_attention import CachedAttentionNode
from mixq_onnx.plugins.launch.checks import checked_nodes
from mixq_onnx.plugins.launch.compiler import HOPPER, architecture_for, check_support
from mixq_onnx.plugins.launch.driver import Gpu, gpu_number
from mixq_onnx.plugins.launch.node import Node
from mixq_onnx.plugins.launch.run import Run
from mixq_onnx.plugins.onnxruntime.library import FILE_NAME, loadable_copy, op_library
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.keywords import checking_keywords

MODEL_NAME = "model.onnx"
"""The name of the model in a folder from `mixq build`."""

# ONNX Runtime computes shapes on the CPU on purpose, and these are the ops that it does that with.
_SHAPE_OPS = frozenset(
    "Abs Add And Cast Ceil Concat ConstantOfShape Div Equal Expand Floor Gather Greater GreaterOrEqual Identity Less "  # noqa: SIM905
    "LessOrEqual Max Min Mod Mul Neg Not Or Range ReduceProd Reshape Shape Size Slice Split Sqrt Squeeze Sub "
    "Unsqueeze Where".split()
)

_log = logging.getLogger("mixq_onnx")


@checking_keywords
def session(
    model: ModelSource, options: ort.SessionOptions | None = None, provider_options: Mapping[str, Any] | None = None
) -> ort.InferenceSession:
    """Open a quantized model, or a folder from `mixq quantize` or `mixq build`, on the GPU.

    `provider_options` are those of the CUDA provider, such as `device_id` and `enable_cuda_graph`. The op library is
    added to `options`, so give each session options of its own.
    """
    gpu = usable_gpu(int((provider_options or {}).get("device_id", 0)))
    loaded, library = _load(model)
    if library:
        return open_on_gpu(loaded, options, provider_options, loadable_copy(library))
    ready, nodes = for_kernels(loaded, [gpu.capability])
    grouped, runs = group_runs(ready)
    return open_on_gpu(grouped, options, provider_options, _library_for(nodes, gpu, runs))


def measured_session(
    model: Model,
    options: ort.SessionOptions | None = None,
    provider_options: Mapping[str, Any] | None = None,
    *,
    node_by_node: bool = False,
) -> ort.InferenceSession:
    """Open a source model as it is, or a quantized one as `session` does.

    ONNX Runtime takes no bf16 from NumPy, so such inputs and outputs become fp32. A profile needs `node_by_node`,
    which leaves each MixQ node a call of its own.
    """
    gpu, prepared = usable_gpu(), prepare(model)
    if any(is_mixq(node.op_type) for node in all_nodes(prepared.proto.graph)):
        ready, nodes = for_kernels(prepared, [gpu.capability])
        ready, runs = (widen_interface(ready), []) if node_by_node else group_runs(widen_interface(ready))
        return open_on_gpu(ready, options, provider_options, _library_for(nodes, gpu, runs))
    return open_on_gpu(widen_interface(runnable(prepared)), options, provider_options)


@checking_keywords
def session_options(*models: ModelSource, device_id: int = 0) -> ort.SessionOptions:
    """Return options with the kernels of these quantized models, for CUDA sessions that the caller makes."""
    gpu, nodes, runs = usable_gpu(device_id), [], []
    if not models:
        raise MixQError("session_options needs the quantized model that the session will open")
    for source in models:
        loaded, _ = _load(source)
        prepared = prepare(loaded)
        stored = [node for _, node in checked_nodes(prepared)]
        ready = for_kernels(loaded, [gpu.capability])[1]
        if _count_attention(ready) > _count_attention(stored):
            cached = any(isinstance(node, CachedAttentionNode) for node in ready)
            cure = "load a folder from `mixq build`" if cached else "quantize it with --fuse-attention"
            _log.warning("%s would be faster with its attention fused: %s", loaded.name, cure)
        nodes += stored
        runs += group_runs(prepared)[1]  # A built model has them as nodes.
    options = ort.SessionOptions()
    # The caller may open some other model, whose nodes must then fail, and not run as their slow functions.
    register_library(options, _library_for(nodes, gpu, runs, refused=every_op()))
    return options


def _count_attention(nodes: Iterable[Node]) -> int:
    return sum(isinstance(node, AttentionNode | CachedAttentionNode) for node in nodes)


def for_kernels(quantized: Model, capabilities: Iterable[int] = ()) -> tuple[Model, list[Node]]:
    """Return the model as the CUDA provider should get it, with its attention fused, and its MixQ nodes.

    `capabilities` are those of the GPUs that will run it. RoPE moves into the layer before attention only if
    they are Hopper's, since no other product applies it. A rewrite that fails its check is left out.
    """
    prepared = prepare(quantized)
    if {node.spec.dtype for _, node in checked_nodes(prepared)} == {TensorProto.FLOAT}:
        _log.warning("%s is fp32, which is much slower on a GPU: quantize it with --dtype fp16", quantized.name)
    fixed = require_inputs(drop_wrong_shapes(prepared), settings(quantized))
    rewritten, matches, _ = rewrite_checked(*plan_loading(fixed, on_hopper=set(capabilities) == {HOPPER}))
    for kind, reason in {(match.kind, match.reason) for match in matches if match.reason}:
        if kind == "padding":
            _log.warning(
                "%s can't replay as a CUDA graph: its tokens are counted on the CPU, as %s", quantized.name, reason
            )
        elif kind in OPERANDS:
            _log.info("%s keeps ONNX Runtime's %s, as %s", quantized.name, kind, reason)
    ready = runnable(restore_defaults(rewritten) if any(match.op_type for match in matches) else prepared)
    nodes = checked_nodes(ready)
    types = {
        name: kind
        for proto, node in nodes
        for name, kind in zip(proto.output, node.op.output_types(node.spec.dtype).values(), strict=True)
    }
    if len({*types.values()}) > 1:  # The op library then can't tell ONNX Runtime every type.
        _state_types(ready, types)
    return ready, [node for _, node in nodes]


def _state_types(model: Model, types: Mapping[str, int]) -> None:
    for graph in all_graphs(model.proto.graph):
        stated = {value.name for value in (*graph.value_info, *graph.output)}
        names = [name for node in graph.node for name in node.output if name in types and name not in stated]
        graph.value_info.extend(helper.make_tensor_value_info(name, types[name], None) for name in names)


def usable_gpu(number: int = 0) -> Gpu:
    """Describe a GPU, or say what keeps ONNX Runtime from using it."""
    gpu = gpu_number(number)
    if CUDA not in ort.get_available_providers():
        raise MixQError(
            "this ONNX Runtime has no CUDA provider: run `pip uninstall onnxruntime onnxruntime-gpu`, "
            "and then install mixq-onnx with its `cuda` extra"
        )
    if missing := missing_libraries():
        raise MixQError(f"ONNX Runtime can't load {', '.join(missing)}: install mixq-onnx with its `cuda` extra")
    return gpu


def open_on_gpu(
    model: Model,
    options: ort.SessionOptions | None = None,
    provider_options: Mapping[str, Any] | None = None,
    library: Path | None = None,
) -> ort.InferenceSession:
    """Open any model on the CUDA provider, and warn of heavy nodes that it leaves to the CPU."""
    options = options or ort.SessionOptions()
    if library:
        register_library(options, library)
    register_users_libraries(options)
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    providers = [(CUDA, dict(provider_options or {})), CPU]
    with as_file(model) as path, runtime_errors(f"ONNX Runtime can't load {model.name} on the GPU"):
        opened = ort.InferenceSession(path, options, providers=providers, enable_fallback=0)
    if CUDA not in opened.get_providers():
        raise MixQError("ONNX Runtime's CUDA provider didn't start: install mixq-onnx with its `cuda` extra")
    on_cpu = (part.get_nodes() for part in opened.get_provider_graph_assignment_info() if part.ep_name == CPU)
    if heavy := Counter(node.op_type for nodes in on_cpu for node in nodes if node.op_type not in _SHAPE_OPS):
        counts = ", ".join(f"{count} {op_type}" for op_type, count in heavy.most_common())
        _log.warning("%s: these nodes run on the CPU, for want of a CUDA kernel: %s", model.name, counts)
    return opened


def _load(model: ModelSource) -> tuple[Model, Path | None]:
    """Return the model, and its op library if it is a folder from `mixq build`."""
    if not (isinstance(model, str | os.PathLike) and Path(model).is_dir()):
        return load_model(model), None
    if not (file := Path(model, MODEL_NAME)).is_file():
        raise MixQError(f"{model} has no {MODEL_NAME}: name one quantized graph, or a folder from `mixq build`")
    return load_model(file), library if (library := Path(model, FILE_NAME)).is_file() else None


def _library_for(nodes: Iterable[Node], gpu: Gpu, runs: Iterable[Run], refused: Iterable[Op] = ()) -> Path:
    architecture, choices = architecture_for(gpu.capability), {}
    for node in dict.fromkeys(nodes):
        check_support(gpu.capability, node.needs_fp8)
        choices[node] = {architecture: node.default_tactics(architecture, gpu.multiprocessors, node.row_bounds[-1])}
    return op_library(choices, refused, runs)
