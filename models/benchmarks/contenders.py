"""The two sides of the model suite: an architecture quantized, and the same under `torch.compile`.

Each lives in a `Worker`. Its steps up to `warm_up` run beside those of the others, and it has the GPU alone for `time`.
"""

import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

import onnxruntime as ort

import mixq_onnx
from mixq_onnx.data import Feed
from mixq_onnx.graph.load import load_model
from mixq_onnx.models.architectures import Architecture, Case
from mixq_onnx.models.benchmarks.sessions import Calls, TimedModel, Timing, latency_us
from mixq_onnx.sources.checkpoints import fetch_checkpoint
from mixq_onnx.sources.locate import Source, locate
from mixq_onnx.sources.request import USUAL
from mixq_onnx.support.extras import needing_extra

_PROFILED_RUNS = 3
_COSTLIEST = 24
_NAMESPACES = re.compile(r"^void |\(anonymous namespace\)::|\w+::")


@dataclass(frozen=True)
class Times:
    """What one contender found for one case."""

    timing: Timing
    why_no_graph: str | None
    session_run_us: float | None = None
    new_shapes_us: float | None = None
    """The time of a `session.run` whose length the session has not seen before."""

    @property
    def us(self) -> float:
        return self.timing.graph_us or self.timing.us


@dataclass
class Contender:
    architecture: Architecture
    folder: Path
    """It holds the checkpoint and its export, which a model's contenders share."""
    cases: tuple[Case, ...]
    calls: dict[Case, Calls] = field(default_factory=dict, init=False)

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint"


@dataclass
class Compiled(Contender):
    """The checkpoint in fp16 under `torch.compile`."""

    attention: str | None = None
    """The name in transformers of an attention to use in place of its default."""
    device: str = "cuda"
    _contexts: ExitStack = field(default_factory=ExitStack, init=False)

    def save(self) -> None:
        with needing_extra("export", "the model suite"):
            from mixq_onnx.sources.exporting import quiet

            with quiet():
                self.architecture.save(self.checkpoint, self.device)

    def warm_up(self) -> None:
        from mixq_onnx.models.benchmarks import torch_peer
        from mixq_onnx.sources.exporting import quiet

        self._contexts.enter_context(quiet())
        files = [file.name for file in self.checkpoint.iterdir()]
        checkpoint = fetch_checkpoint(self.folder.name, files, self.checkpoint.joinpath)
        function = torch_peer.load_function(Source(checkpoint.name, {}, checkpoint=checkpoint))
        if self.attention:
            function.model.set_attn_implementation(self.attention)
        self._contexts.enter_context(torch_peer.compiled(function, self.device))
        self.calls = {case: torch_peer.warm_up(function, self.architecture.feed(case)) for case in self.cases}

    def time(self) -> dict[Case, Times]:
        from mixq_onnx.models.benchmarks.torch_peer import NO_CAPTURE

        return {case: Times(calls.time(), None if calls.replay else NO_CAPTURE) for case, calls in self.calls.items()}


@dataclass
class Quantized(Contender):
    """The checkpoint after `quantize` with `dtype="fp16"` and these `flags`, in a `session`."""

    flags: Mapping[str, Any] = field(default_factory=dict)
    _why_no_graph: str | None = field(default=None, init=False)
    _plain: ort.InferenceSession | None = field(default=None, init=False)

    @property
    def output(self) -> Path:
        return self.folder / "-".join(["quantized", *self.flags]) / "model.onnx"

    def import_exporter(self) -> None:
        """Load PyTorch's exporter, which takes seconds, while the checkpoint is still being written."""
        with needing_extra("export", "the model suite"):
            import_module("mixq_onnx.sources.exporting")

    def export(self) -> None:
        """Export the checkpoint, which `quantize` would do, but once for all of a model's contenders."""
        with self._own_exports():
            locate(self.checkpoint, USUAL)

    def quantize(self) -> None:
        with self._own_exports():
            source = load_model(locate(self.checkpoint, USUAL).only_graph("timing"))
            sample = _only(self.architecture.sample(), source.inputs)
            mixq_onnx.quantize(self.checkpoint, f"{self.output.parent}/", calib=[sample], dtype="fp16", **self.flags)

    def warm_up(self) -> None:
        model = TimedModel(self.output)
        feeds = {case: _only(self.architecture.feed(case), model.session.get_inputs()) for case in self.cases}
        self.calls = dict(zip(feeds, model.warm_up(list(feeds.values())), strict=True))
        self._why_no_graph = model.why_no_graph
        if (first := self.architecture.cases[0]) in feeds:
            self._plain = mixq_onnx.session(self.output)
            self._plain.run(None, feeds[first])

    def time(self) -> dict[Case, Times]:
        plain = {self.architecture.cases[0]: time_plain_runs(self._plain, self.architecture)} if self._plain else {}
        return {
            case: Times(calls.time(), self._why_no_graph, *plain.get(case, ())) for case, calls in self.calls.items()
        }

    def load_profiler(self) -> None:
        """Profile one case and forget it, since the profiler takes seconds to start."""
        _profile(self.calls[self.cases[0]])

    def profile(self) -> dict[Case, dict[str, Any]]:
        return {case: _profile(calls) for case, calls in self.calls.items()}

    @contextmanager
    def _own_exports(self) -> Iterator[None]:
        """Keep the export of random weights out of the user's cache, and what `quantize` has to say off the screen."""
        logging.getLogger("mixq_onnx").setLevel(logging.ERROR)
        with patch.dict(os.environ, MIXQ_CACHE_DIR=str(self.folder / "cache")):
            yield
        logging.getLogger("mixq_onnx").setLevel(logging.WARNING)


def time_plain_runs(session: ort.InferenceSession, architecture: Architecture) -> tuple[float, float | None]:
    """Time `session.run` on NumPy arrays: at the first case, and for text at lengths that count down from there."""

    def time(cases: Iterable[Case]) -> float:
        feeds = itertools.cycle([_only(architecture.feed(case), session.get_inputs()) for case in cases])
        return latency_us(lambda: session.run(None, next(feeds)), lambda: None)

    first = architecture.cases[0]
    shorter = [first._replace(tokens=tokens) for tokens in range(first.tokens - 1, 0, -1)]
    return time([first]), time(shorter) if "input_ids" in architecture.feed(first) else None


def _only(feed: Feed, inputs: Iterable[Any]) -> Feed:
    return {value.name: feed[value.name] for value in inputs}


def _profile(calls: Calls) -> dict[str, Any]:
    """Return the launches of one call, and its costliest kernels."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profiler:
        for _ in range(_PROFILED_RUNS):
            calls.direct()
            calls.wait()
    events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return sum_by_kernel([(event.name, event.device_time) for event in events], _PROFILED_RUNS)


def sum_by_kernel(events: Iterable[tuple[str, float]], runs: int) -> dict[str, Any]:
    """Average launches, each a name and its microseconds, over the runs. A template's instances count as one kernel."""
    launches, times = Counter[str](), dict[str, float]()
    for full_name, us in events:
        name = re.split(r"[<(]", _NAMESPACES.sub("", full_name))[0].strip()
        launches[name] += 1
        times[name] = times.get(name, 0) + us
    costliest = sorted(times, key=lambda name: -times[name])[:_COSTLIEST]
    kernels = [
        {"name": name, "launches": launches[name] // runs, "us": round(times[name] / runs, 1)} for name in costliest
    ]
    return {"launches": launches.total() // runs, "kernels": kernels}
