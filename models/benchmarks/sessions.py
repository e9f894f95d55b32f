"""Timing a whole model on ONNX Runtime's CUDA provider, with its inputs and outputs on the GPU."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import onnxruntime as ort

from mixq_onnx.data import Feed
from mixq_onnx.execution.cpu import runtime_errors
from mixq_onnx.execution.cuda import measured_session, session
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


@dataclass(frozen=True)
class Calls:
    """The ways to run one feed, warmed up, with its inputs and outputs on the GPU."""

    direct: Callable[[], object]
    replay: Callable[[], object] | None
    """It runs the CUDA graph, if the model can be one."""
    wait: Callable[[], object]
    first_output: Callable[[], Any]

    def time(self) -> Timing:
        us = latency_us(self.direct, self.wait)
        return Timing(us, latency_us(self.replay, self.wait) if self.replay else None, self.first_output())


class TimedModel(SessionRunner):
    """This runner can also time itself. `in_place` maps an output to the input whose memory it takes.

    A path is opened as users open it, by `mixq_onnx.session`.
    """

    def __init__(
        self, model: Model | Path, in_place: Mapping[str, str] | None = None, entries: Mapping[str, str] | None = None
    ) -> None:
        """`entries` are added to the session's configuration."""
        self._name, self._in_place, self._graph_ids = model.name, in_place or {}, itertools.count(1)
        self.why_no_graph: str | None = None
        open_with = partial(session, model) if isinstance(model, Path) else partial(measured_session, model)
        try:
            opened = open_with(_quiet_options(entries or {}), {**_EXACT_ARENA, "enable_cuda_graph": 1})
        except MixQError as error:
            if "graph capture" not in str(error).lower():
                raise
            self.why_no_graph = "it has control flow, or nodes that run on the CPU"
            opened = open_with(_quiet_options(entries or {}), _EXACT_ARENA)
        super().__init__(opened, _run_options(_NO_GRAPH))

    def time(self, feed: Feed) -> Timing:
        """Return the median time of a call, from its start until the GPU has finished."""
        (calls,) = self.warm_up([feed])
        with runtime_errors(f"{self._name} can't run these inputs"):
            return calls.time()

    def warm_up(self, feeds: Sequence[Feed]) -> list[Calls]:
        """Return the calls for each feed, which may then be made in any order."""
        with runtime_errors(f"{self._name} can't run these inputs"):
            # Every input and output gets its memory first, or it could lie where a graph keeps its temporary values.
            bindings = [bound(self.session, feed, self._in_place) for feed in feeds]
            direct = [self._warmed(binding, _NO_GRAPH) for binding in bindings]
            replays = [None if self.why_no_graph else self._warmed(each, next(self._graph_ids)) for each in bindings]
        return [
            Calls(call, replay, binding.synchronize_outputs, partial(_first_output, binding))
            for call, replay, binding in zip(direct, replays, bindings, strict=True)
        ]

    def _warmed(self, binding: ort.IOBinding, graph_id: int) -> Callable[[], object]:
        run = partial(self.session.run_with_iobinding, binding, _run_options(graph_id))
        for _ in range(_WARM_UP_RUNS):
            run()
        binding.synchronize_outputs()
        return run


def _first_output(binding: ort.IOBinding) -> Any:
    first = binding.get_outputs()[0]
    return first.numpy() if first.is_tensor() else None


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


def bound(opened: ort.InferenceSession, feed: Feed, in_place: Mapping[str, str]) -> ort.IOBinding:
    """Copy a feed to where the session reads it, and leave the outputs on the GPU."""
    binding = opened.io_binding()
    shared = {name: ort.OrtValue.ortvalue_from_numpy(feed[name], "cuda") for name in in_place.values()}
    for name, array in widened(feed).items():
        if name in shared:
            binding.bind_ortvalue_input(name, shared[name])
        else:
            binding.bind_cpu_input(name, array)
    for output in opened.get_outputs():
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


def _quiet_options(entries: Mapping[str, str]) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 4  # Failures arrive as exceptions.
    for entry in entries.items():
        options.add_session_config_entry(*entry)
    return options
