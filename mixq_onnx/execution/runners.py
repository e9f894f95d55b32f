"""Polygraphy runners for `mixq compare --backend cuda` and `--backend trt`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun
from polygraphy.backend.base import BaseRunner
from polygraphy.common import TensorMetadata

from mixq_onnx.data import Feeds
from mixq_onnx.errors import MixQError
from mixq_onnx.graph.load import ModelSource, load_model
from mixq_onnx.graph.model import Model, dtype_of
from mixq_onnx.graph.prepare import inline_all, prepare
from mixq_onnx.graph.walk import assign
from mixq_onnx.ops import DOMAIN
from mixq_onnx.plugins.launch.checks import checked_nodes
from mixq_onnx.plugins.launch.driver import current_gpu
from mixq_onnx.plugins.launch.resident import Resident
from mixq_onnx.plugins.tensorrt import library
from mixq_onnx.plugins.tensorrt.builder import build
from mixq_onnx.plugins.tensorrt.execution import GraphedEngine
from mixq_onnx.plugins.tensorrt.profiles import covering


class _Runner(BaseRunner):
    """Polygraphy has no NumPy bfloat16, so such values come and go as fp32."""

    def __init__(self, model: Model, feeds: Feeds, run: Any) -> None:
        super().__init__(name=f"{model.name} on the GPU")
        self._types = {value.name: dtype_of(value.type.tensor_type.elem_type) for value in model.inputs}
        self._ranks, self._run = {name: array.ndim for name, array in feeds[0].items()}, run

    def get_input_metadata_impl(self) -> TensorMetadata:
        metadata = TensorMetadata()
        for name, dtype in self._types.items():
            metadata.add(name, _carried(dtype), [-1] * self._ranks[name])
        return metadata

    def infer_impl(self, feed_dict: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        self.inference_time = 0.0  # Polygraphy asks for one; `mixq bench` measures speed
        outputs = self._run({name: feed_dict[name].astype(dtype, copy=False) for name, dtype in self._types.items()})
        return {name: array.astype(_carried(array.dtype), copy=False) for name, array in outputs.items()}


def _carried(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype.name == "bfloat16" else dtype


def cuda_runner(source: ModelSource, feeds: Feeds) -> BaseRunner:
    """MixQ nodes run on the GPU through the programs that the plugins run, and all else on ONNX's own evaluator."""
    model = inline_all(prepare(load_model(source)))
    nodes = {proto.output[0]: node for proto, node in checked_nodes(model)}
    current_gpu()
    resident: dict[str, Resident] = {}

    def run_node(self: OpRun, *inputs: np.ndarray, **attributes: Any) -> tuple[np.ndarray, ...]:
        key = self.onnx_node.output[0]
        node = nodes[key]
        values = dict(zip(node.op.inputs, inputs, strict=True))
        if key not in resident:
            resident[key] = Resident(node, {name: values[name] for name in values if name not in node.varying})
        return tuple(resident[key].run({name: values[name] for name in node.varying}).values())

    proto = model.to_proto()
    assign(proto.functions, [])
    op_types = {node.op.name for node in nodes.values()}
    evaluator = ReferenceEvaluator(
        proto, new_ops=[type(name, (OpRun,), {"op_domain": DOMAIN, "_run": run_node}) for name in op_types]
    )

    def run(feed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        with np.errstate(all="ignore"):  # masks overflow on purpose
            return dict(zip(evaluator.output_names, evaluator.run(None, feed), strict=True))

    return _Runner(model, feeds, run)


def trt_runner(source: ModelSource, feeds: Feeds) -> BaseRunner:
    """Builds an engine for the shapes of these feeds."""
    model, trt = load_model(source), library.load_plugins()
    current_gpu()
    log, engine = library.log(), build(source, shapes=covering(feeds))
    runtime = trt.Runtime(log)
    if (loaded := runtime.deserialize_cuda_engine(engine.serialized)) is None:
        raise MixQError(f"{trt.__name__} can't load an engine on this GPU: {' '.join(log.errors)}")
    return _Runner(model, feeds, GraphedEngine(loaded, owner=runtime).run)
