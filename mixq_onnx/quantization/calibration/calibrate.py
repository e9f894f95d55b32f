"""This module runs the samples twice: through the source for statistics, and through the result for its error."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from mixq_onnx.data import Feeds
from mixq_onnx.execution.cpu import CUDA, best_provider
from mixq_onnx.graph.model import Model
from mixq_onnx.metrics.masks import removes_padding
from mixq_onnx.metrics.outputs import Accumulator, OutputMetrics
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.quantization.calibration.directions import MOST_ROWS
from mixq_onnx.quantization.calibration.runner import StagedRun
from mixq_onnx.quantization.calibration.statistics import ColumnStats, SamplingCollector, SketchingCollector, Statistics
from mixq_onnx.quantization.calibration.watcher import RangeWatcher
from mixq_onnx.quantization.calibration.wide_layers import in_pieces
from mixq_onnx.support.parallel import ONE_AT_A_TIME, Backlog, Workers
from mixq_onnx.support.progress import Progress
from mixq_onnx.support.scratch import Scratch

CHECKED_SAMPLES = 4
"""The summary's error is measured on at most this many, unless samples are held out for it."""

_STAGE_BYTES = 64 << 20  # at most, since the runtime widens all of a stage's weights to fp32 at once


@dataclass(frozen=True)
class Baseline:
    """A baseline holds some samples and the source's outputs for them, against which errors are measured."""

    source: StagedRun
    feeds: Feeds
    folder: Path | None
    progress: Progress

    @classmethod
    def of(
        cls, source: Model, feeds: Feeds, folder: Path | None, progress: Progress, watcher: RangeWatcher | None = None
    ) -> Self:
        size = None if best_provider() == CUDA else _stage_bytes(source)
        run = _outputs(source, feeds, folder, progress, "Running the source", size, watcher)
        return cls(run, feeds, folder, progress)

    def measure(self, model: Model) -> tuple[OutputMetrics, ...]:
        size = _stage_bytes(model)
        run = _outputs(in_pieces(model), self.feeds, self.folder, self.progress, "Measuring the error", size)
        return self.errors(model, run)

    def itself(self, source: Model) -> tuple[OutputMetrics, ...]:
        """Measure the source against itself, which gives no error but shows which metrics apply."""
        return self.errors(source, self.source)

    def errors(self, model: Model, run: StagedRun, first: int = 0) -> tuple[OutputMetrics, ...]:
        """Return the errors of a finished run that has the same samples from its `first` on."""
        errors = Accumulator(model.proto.graph.output, proved_masks=removes_padding(model))
        for sample, feed in enumerate(self.feeds):
            errors.add(feed, self.source.outputs(sample), run.outputs(first + sample), self.feeds.origin(sample))
        return errors.result()


class _Behind:
    """This hands rows to a collector in a lane of a backlog."""

    def __init__(self, collector: SketchingCollector, backlog: Backlog) -> None:
        self._collector, self._submit = collector, backlog.lane()

    def add(self, rows: np.ndarray) -> None:
        self._submit(partial(self._collector.add, rows), rows.nbytes)

    def finish(self, scratch: Scratch) -> Future[ColumnStats | None]:
        return self._submit(lambda: self._collector.result(scratch) if self._collector.reached else None, 0)


def collect_statistics(
    model: Model,
    layers: Sequence[Layer],
    feeds: Feeds,
    folder: Path | None,
    progress: Progress,
    *,
    sample_rows: bool = False,
    workers: Workers = ONE_AT_A_TIME,
    watcher: RangeWatcher | None = None,
) -> tuple[Statistics, Baseline]:
    """Return the layers' statistics, and a baseline of the first samples."""
    run = StagedRun(
        model,
        feeds,
        layers,
        keep=CHECKED_SAMPLES,
        folder=folder,
        progress=progress,
        workers=workers,
        watcher=watcher,
        every_token=True,
    )
    scratch = Scratch(folder)
    kind, rows_a_sample = SamplingCollector if sample_rows else SketchingCollector, -(-MOST_ROWS // len(feeds))
    # A GPU runs the samples faster than one core takes in their rows, so it goes on to the next stages meanwhile.
    backlog = Backlog(workers.limit if best_provider() == CUDA else 0)
    found: dict[str, Future[ColumnStats | None]] = {}
    for group, seen in run.collect(lambda k: _Behind(kind(k, rows_a_sample), backlog)):
        found |= dict.fromkeys((layer.key for layer in group), seen.finish(scratch))
    backlog.wait()
    statistics = {layer.key: stats for layer in layers if layer.key in found and (stats := found[layer.key].result())}
    return statistics, Baseline(run, feeds[:CHECKED_SAMPLES], folder, progress)


def _outputs(
    model: Model,
    feeds: Feeds,
    folder: Path | None,
    progress: Progress,
    title: str,
    size: int | None,
    watcher: RangeWatcher | None = None,
) -> StagedRun:
    """Run a model in stages of this size, and keep every sample's outputs."""
    run = StagedRun(
        model, feeds, keep=len(feeds), folder=folder, progress=progress, title=title, stage_bytes=size, watcher=watcher
    )
    return run.run()


def _stage_bytes(model: Model) -> int:
    """A small model peaks in these runs, so it gets smaller stages. A large one would only lose time opening more."""
    return min(max(model.size // 16, _STAGE_BYTES // 4), _STAGE_BYTES)
