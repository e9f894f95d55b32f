"""The runner behind `mixq compare --backend trt`."""

import weakref
from collections.abc import Mapping, Sequence

import numpy as np

from mixq_onnx.data import Feeds
from mixq_onnx.execution.verification.loading import for_tensorrt
from mixq_onnx.graph.branches import switches, take_branches
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.graph.widen import widened
from mixq_onnx.plugins.launch.driver import current_gpu
from mixq_onnx.plugins.tensorrt import library
from mixq_onnx.plugins.tensorrt.builder import build_engine, shape_tensors
from mixq_onnx.plugins.tensorrt.execution import GraphedEngine
from mixq_onnx.plugins.tensorrt.profiles import Range, covering
from mixq_onnx.support.errors import MixQError


class EngineRunner:
    """It builds an engine for the shapes of the feeds, and for a merged decoder one for each branch that they take."""

    def __init__(self, model: Model, feeds: Feeds) -> None:
        library.module()
        current_gpu()
        prepared = for_tensorrt(prepare(model))
        self._switches = [name for name in switches(prepared) if name in feeds.names]
        self._engines: dict[tuple[bool, ...], tuple[GraphedEngine, list[str]]] = {}
        for taken in dict.fromkeys(map(self._branches, feeds)):
            branch = take_branches(prepared, dict(zip(self._switches, taken, strict=True)))
            names = [value.name for value in branch.inputs]
            own = ({name: feed[name] for name in names} for feed in feeds if self._branches(feed) == taken)
            engine = _loaded_engine(branch, covering(own, shape_tensors(branch)))
            self._engines[taken] = engine, names
            weakref.finalize(self, engine.save_cache)

    def _branches(self, feed: Mapping[str, np.ndarray]) -> tuple[bool, ...]:
        return tuple(bool(feed[name].item()) for name in self._switches)

    def run(self, feed: Mapping[str, np.ndarray], outputs: Sequence[str] | None = None) -> dict[str, np.ndarray]:
        engine, names = self._engines[self._branches(feed)]
        results = widened(engine.run({name: feed[name] for name in names}))
        return results if outputs is None else {name: results[name] for name in outputs}


def _loaded_engine(model: Model, ranges: Mapping[str, Range]) -> GraphedEngine:
    trt, log, engine = library.module(), library.log(), build_engine(model, shapes=ranges)
    runtime = trt.Runtime(log)
    runtime.engine_host_code_allowed = True  # The C++ plugin may be inside it.
    if engine.plugin_file:
        runtime.get_plugin_registry().load_library(str(engine.plugin_file))
    if (loaded := runtime.deserialize_cuda_engine(engine.serialized)) is None:
        raise MixQError(f"{trt.__name__} can't load an engine on this GPU: {' '.join(log.errors)}")
    return GraphedEngine(loaded, owner=runtime)
