"""These steps read the samples, and learn from them or from saved statistics what each layer's input is like."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mixq_onnx.data import Feeds
from mixq_onnx.graph.model import Model
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.quantization.budget import hold_out
from mixq_onnx.quantization.calibration.calibrate import CHECKED_SAMPLES, Baseline, collect_statistics
from mixq_onnx.quantization.calibration.saved import load_statistics, save_statistics
from mixq_onnx.quantization.calibration.statistics import ColumnStats, Statistics
from mixq_onnx.quantization.options import Options
from mixq_onnx.quantization.planned_layers import PlannedLayers
from mixq_onnx.quantization.planning.groups import Group, find_groups, group_stats
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.parallel import Workers
from mixq_onnx.support.progress import Progress

_FP16_MAX = float(np.finfo(np.float16).max)


@dataclass(frozen=True)
class CalibratedModel:
    """A calibrated model can be quantized in any number of ways."""

    source: Model
    groups: Sequence[Group]
    statistics: Statistics | None
    """None if there is no data."""
    feeds: Feeds
    """The samples that calibration ran on."""
    baseline: Baseline | None
    """None if there are no samples."""
    high_effort: bool
    folder: Path | None
    progress: Progress
    workers: Workers

    def reached_groups(self) -> dict[Group, ColumnStats]:
        """Return the statistics of each group that some sample reached."""
        return {group: stats for group in self.groups if (stats := group_stats(group, self.statistics or {}))}


def calibrate(
    source: Model, planned: PlannedLayers, feeds: Feeds, options: Options, folder: Path | None, progress: Progress
) -> CalibratedModel:
    layers, plan, statistics, baseline = planned.layers, planned.plan, None, None
    workers = Workers(options.max_memory)
    if layers and options.stats is not None:
        statistics = load_statistics(Path(options.stats), planned.candidates, source.name)
    if options.calib is not None:
        if plan.hold_out:
            feeds, held_out = hold_out(feeds)
            baseline = Baseline.of(source, held_out, folder, progress)
            if planned.budget:
                planned.budget.check_applies(baseline.itself(source), source.name)
        if layers and statistics is None:
            # Saved statistics cover every layer, so that they serve any filter later.
            watched, rows = planned.candidates if options.save_stats else layers, planned.budget or plan.high_effort
            statistics, seen = collect_statistics(
                source, watched, feeds, folder, progress, sample_rows=bool(rows), workers=workers
            )
            baseline = baseline or seen
        baseline = baseline or Baseline.of(source, feeds[:CHECKED_SAMPLES], folder, progress)
    if layers and options.save_stats is not None:
        save_statistics(Path(options.save_stats), statistics or {}, planned.candidates)
    if options.dtype and statistics:
        _check_fp16_range(source, layers, statistics)
    groups = find_groups(layers)
    return CalibratedModel(source, groups, statistics, feeds, baseline, plan.high_effort, folder, progress, workers)


def _check_fp16_range(source: Model, layers: Sequence[Layer], statistics: Statistics) -> None:
    for layer in layers:
        if layer.key in statistics and (peak := float(statistics[layer.key].peak.max())) > _FP16_MAX:
            raise MixQError(
                f"{source.name} can't run in fp16: the input of layer '{layer.key}' reaches {peak:.3g}, "
                "and fp16 ends at 65504. Leave out --dtype fp16."
            )
