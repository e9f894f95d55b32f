"""The Polygraphy runner for `mixq compare --backend trt`."""

from collections.abc import Mapping

import numpy as np
from polygraphy.backend.base import BaseRunner
from polygraphy.common import TensorMetadata

from mixq_onnx.data import Feeds
from mixq_onnx.graph.branches import switches, take_branches
from mixq_onnx.graph.model import Model, dtype_of
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.passes.normalize.expand import for_tensorrt
from mixq_onnx.plugins.launch.driver import current_gpu
from mixq_onnx.plugins.tensorrt import library
from mixq_onnx.plugins.tensorrt.builder import build_engine, shape_tensors
from mixq_onnx.plugins.tensorrt.execution import GraphedEngine
from mixq_onnx.plugins.tensorrt.profiles import Range, covering
from mixq_onnx.support.errors import MixQError


class EngineRunner(BaseRunner):
    """It builds an engine for the shapes of the feeds, and for a merged decoder one for each branch that they take.

    Polygraphy has no NumPy bfloat16, so that travels as fp32.
    """

    def __init__(self, model: Model, feeds: Feeds) -> None:
        super().__init__(name=f"{model.name} in TensorRT")
        self._types = {value.name: dtype_of(value.type.tensor_type.elem_type) for value in model.inputs}
        self._ranks = {name: array.ndim for name, array in feeds[0].items()}
        library.load_plugins()
        current_gpu()
        prepared = for_tensorrt(prepare(model))
        self._switches = [name for name in switches(prepared) if name in self._types]
        self._engines: dict[tuple[bool, ...], tuple[GraphedEngine, list[str]]] = {}
        for taken in dict.fromkeys(map(self._branches, feeds)):
            branch = take_branches(prepared, dict(zip(self._switches, taken, strict=True)))
            names = [value.name for value in branch.inputs]
            own = ({name: feed[name] for name in names} for feed in feeds if self._branches(feed) == taken)
            self._engines[taken] = _loaded_engine(branch, covering(own, shape_tensors(branch))), names

    def _branches(self, feed: Mapping[str, np.ndarray]) -> tuple[bool, ...]:
        return tuple(bool(feed[name].item()) for name in self._switches)

    def get_input_metadata_impl(self) -> TensorMetadata:
        metadata = TensorMetadata()
        for name, dtype in self._types.items():
            metadata.add(name, _carried(dtype), [-1] * self._ranks[name])
        return metadata

    def infer_impl(self, feed_dict: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        self.inference_time = 0.0  # Polygraphy asks for one; `mixq bench` measures speed
        engine, names = self._engines[self._branches(feed_dict)]
        outputs = engine.run({name: feed_dict[name] for name in names})
        return {name: array.astype(_carried(array.dtype), copy=False) for name, array in outputs.items()}

    def deactivate_impl(self) -> None:
        for engine, _ in self._engines.values():
            engine.save_cache()


def _carried(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.float32) if dtype.name == "bfloat16" else dtype


def _loaded_engine(model: Model, ranges: Mapping[str, Range]) -> GraphedEngine:
    trt, log, engine = library.module(), library.log(), build_engine(model, shapes=ranges)
    runtime = trt.Runtime(log)
    runtime.engine_host_code_allowed = True  # The C++ plugin may be inside it.
    if engine.plugin_file:
        runtime.get_plugin_registry().load_library(str(engine.plugin_file))
    if (loaded := runtime.deserialize_cuda_engine(engine.serialized)) is None:
        raise MixQError(f"{trt.__name__} can't load an engine on this GPU: {' '.join(log.errors)}")
    return GraphedEngine(loaded, owner=runtime)
