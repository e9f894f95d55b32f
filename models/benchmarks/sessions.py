"""Timing a whole model on ONNX Runtime's CUDA provider, with its inputs and outputs on the GPU."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import onnxruntime as ort

from mixq_onnx.data import Feed
from mixq_onnx.execution.cpu import runtime_errors
from mixq_onnx.execution.cuda import measured_session
from mixq_onnx.execution.runner import SessionRunner
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.widen import widened
from mixq_onnx.support.errors import MixQError

_WARM_UP_RUNS = 5  # ONNX Runtime captures a graph during its first few runs.
_TIMED_RUNS = 21
_REST_S = 0.05
_NO_GRAPH = -1
_EXACT_ARENA = {"arena_extend_strategy": "kSameAsRequested"}  # By default it doubles, which hides what a model needs.


@dataclass(frozen=True)
class Timing:
    us: float
    graph_us: float | None
    """The time as a CUDA graph, if the model can be one."""
    first_output: Any


class TimedModel(SessionRunner):
    """This runner can also time itself. `in_place` maps an output to the input whose memory it takes."""

    def __init__(self, model: Model, in_place: Mapping[str, str] | None = None) -> None:
        self._name, self._in_place, self._graph_ids = model.name, in_place or {}, itertools.count(1)
        self.why_no_graph: str | None = None
        try:
            session = measured_session(model, _quiet_options(), {**_EXACT_ARENA, "enable_cuda_graph": 1})
        except MixQError as error:
            if "graph capture" not in str(error).lower():
                raise
            self.why_no_graph = "it has control flow, or nodes that run on the CPU"
            session = measured_session(model, _quiet_options(), _EXACT_ARENA)
        super().__init__(session, _run_options(_NO_GRAPH))

    def time(self, feed: Feed) -> Timing:
        """Return the median time of a call, from its start until the GPU has finished."""
        with runtime_errors(f"{self._name} can't run these inputs"):
            binding = bound(self.session, feed, self._in_place)
            us = self._microseconds(binding, _NO_GRAPH)
            graph_us = None if self.why_no_graph else self._microseconds(binding, next(self._graph_ids))
            first = binding.get_outputs()[0]
            return Timing(us, graph_us, first.numpy() if first.is_tensor() else None)

    def _microseconds(self, binding: ort.IOBinding, graph_id: int) -> float:
        run = partial(self.session.run_with_iobinding, binding, _run_options(graph_id))
        return latency_us(run, binding.synchronize_outputs)


def latency_us(run: Callable[[], object], wait: Callable[[], object]) -> float:
    """Return the median time from the start of `run` until `wait` finds that the GPU has finished."""
    times = []
    time.sleep(_REST_S)  # so that no contender inherits the last one's power limit
    for _ in range(_WARM_UP_RUNS + _TIMED_RUNS):
        start = time.perf_counter()
        run()
        wait()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times[_WARM_UP_RUNS:])


def bound(session: ort.InferenceSession, feed: Feed, in_place: Mapping[str, str]) -> ort.IOBinding:
    """Copy a feed to where the session reads it, and leave the outputs on the GPU."""
    binding = session.io_binding()
    shared = {name: ort.OrtValue.ortvalue_from_numpy(feed[name], "cuda") for name in in_place.values()}
    for name, array in widened(feed).items():
        if name in shared:
            binding.bind_ortvalue_input(name, shared[name])
        else:
            binding.bind_cpu_input(name, array)
    for output in session.get_outputs():
        if output.name in in_place:
            binding.bind_ortvalue_output(output.name, shared[in_place[output.name]])
        else:
            binding.bind_output(output.name, "cuda")
    binding.synchronize_inputs()
    return binding


def _run_options(graph_id: int) -> ort.RunOptions:
    options = ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph_id))
    return options


def _quiet_options() -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # Failures arrive as exceptions.
    return options
