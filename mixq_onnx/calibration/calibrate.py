"""The two passes over the samples: the source's for statistics, and the quantized model's for its error."""

from collections.abc import Sequence
from pathlib import Path

from mixq_onnx.calibration.runner import StagedRun
from mixq_onnx.calibration.statistics import ColumnCollector, Statistics
from mixq_onnx.comparison.metrics import Accumulator, OutputMetrics
from mixq_onnx.data import Feeds
from mixq_onnx.graph.layer import Layer
from mixq_onnx.graph.model import Model
from mixq_onnx.progress import Progress

CHECKED_SAMPLES = 4
"""The summary's error is measured on at most this many."""


def calibrate(
    model: Model, layers: Sequence[Layer], feeds: Feeds, folder: Path | None, progress: Progress
) -> tuple[Statistics, StagedRun]:
    """The layers' statistics, and the run, which holds the source's outputs for `measure`."""
    run = StagedRun(model, feeds, layers, keep=CHECKED_SAMPLES, folder=folder, progress=progress)
    found = {layer.key: seen.stats for group, seen in run.collect(ColumnCollector) if seen.reached for layer in group}
    return {layer.key: found[layer.key] for layer in layers if layer.key in found}, run


def measure(
    model: Model, source: StagedRun, feeds: Feeds, folder: Path | None, progress: Progress
) -> tuple[OutputMetrics, ...]:
    """The error of `model` on `feeds`, which are the first samples of the source's run."""
    run = StagedRun(model, feeds, keep=len(feeds), folder=folder, progress=progress, title="Measuring the error").run()
    errors = Accumulator(model.proto.graph.output)
    for sample, feed in enumerate(feeds):
        errors.add(feed, source.outputs(sample), run.outputs(sample))
    return errors.result()
