"""This module finds the ranges of a model's values when there is no data, by running it on inputs that are made up."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mixq_onnx.data.feeds import Feeds, Sample
from mixq_onnx.data.inputs import Input
from mixq_onnx.execution.verification.probes import Probes
from mixq_onnx.passes.fp16.ranges import LARGE
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.quantization.calibration.runner import StagedRun
from mixq_onnx.quantization.calibration.statistics import ColumnCollector, Statistics
from mixq_onnx.quantization.calibration.watcher import RangeWatcher
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.progress import Progress


def watch_made_up_inputs(
    watcher: RangeWatcher, layers: Sequence[Layer], statistics: Statistics, folder: Path | None, progress: Progress
) -> None:
    """Show the watcher a few probes. It sees nothing if the model runs none of them.

    If `statistics` say that real data took a layer's input near fp16's limit, every range is scaled up to match.
    """
    inputs = [Input.of(value) for value in watcher.model.inputs]
    probes = Probes.of(watcher.model, None, (), right_padded=True)
    attempts = [found for form in probes.forms() if (found := list(probes.attempts(form)))]
    peaks = {key: peak for key, stats in statistics.items() if (peak := float(stats.peak.max())) > LARGE}
    large = [layer for layer in layers if layer.key in peaks]
    boldest, most_cautious = [each[0] for each in attempts], [each[-1] for each in attempts]
    for chosen in (boldest, most_cautious, most_cautious[:1]) if attempts else ():
        feeds = Feeds([Sample(probe.description, probe.feed.copy) for probe in chosen], inputs)
        run = StagedRun(watcher.model, feeds, large, folder=folder, progress=progress, title="Probing", watcher=watcher)
        with suppress(MixQError):  # The summary has a note if no attempt runs.
            shown = [
                (layer, found.stats.peak.max()) for group, found in run.collect(ColumnCollector) for layer in group
            ]
            factor = max([1.0, *(peaks[layer.key] / float(peak) for layer, peak in shown if peak)])
            watcher.merge({name: (low * factor, high * factor) for name, (low, high) in watcher.seen.items()})
            return
        watcher.seen.clear()
