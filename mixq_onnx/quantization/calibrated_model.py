"""These steps read the samples, and learn from them or from saved statistics what each layer's input is like."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mixq_onnx.data import Feeds
from mixq_onnx.graph.model import Model
from mixq_onnx.passes.fp16.ranges import Ranges
from mixq_onnx.quantization.budget import hold_out
from mixq_onnx.quantization.calibration.calibrate import CHECKED_SAMPLES, Baseline, collect_statistics
from mixq_onnx.quantization.calibration.made_up import watch_made_up_inputs
from mixq_onnx.quantization.calibration.rare_experts import with_borrowed
from mixq_onnx.quantization.calibration.runner import StagedRun
from mixq_onnx.quantization.calibration.saved import load_statistics, save_statistics
from mixq_onnx.quantization.calibration.statistics import ColumnStats, Statistics
from mixq_onnx.quantization.calibration.watcher import RangeWatcher
from mixq_onnx.quantization.converted_source import converts
from mixq_onnx.quantization.options import Options
from mixq_onnx.quantization.planned_layers import PlannedLayers
from mixq_onnx.quantization.planning.groups import Group, find_groups, group_stats
from mixq_onnx.support.parallel import Workers
from mixq_onnx.support.progress import Progress

_MADE_UP = "What fits fp16 was judged on made-up inputs. Pass --calib to judge it on real ones, or use --dtype bf16."
_UNCHECKED = (
    "The model runs no made-up input, so an overflow of fp16 would go unseen. Pass --calib, or use --dtype bf16."
)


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
    ranges: Ranges
    """Of the source's values, if it is to become fp16."""
    notes: Sequence[str]

    def reached_groups(self) -> dict[Group, ColumnStats]:
        """Return the statistics of each group that some sample reached."""
        return {group: stats for group in self.groups if (stats := group_stats(group, self.statistics or {}))}


def calibrate(
    source: Model, planned: PlannedLayers, feeds: Feeds, options: Options, folder: Path | None, progress: Progress
) -> CalibratedModel:
    layers, plan, statistics, baseline = planned.layers, planned.plan, None, None
    workers, needs_ranges = Workers(options.max_memory), options.dtype == "fp16" and converts(source, layers, "fp16")
    watcher = RangeWatcher(source) if needs_ranges or options.save_stats else None
    if layers and options.stats is not None:
        statistics = load_statistics(Path(options.stats), planned.candidates, source.name, watcher, folder)
    if options.calib is not None:
        is_watched = bool(watcher and watcher.seen)
        if plan.hold_out:
            feeds, held_out = hold_out(feeds)
            baseline = Baseline.of(source, held_out, folder, progress, watcher)
            if planned.budget:
                planned.budget.check_applies(baseline.itself(source), source.name)
        if layers and statistics is None:
            # Saved statistics cover every layer, so that they serve any filter later.
            watched, rows = planned.candidates if options.save_stats else layers, planned.budget or plan.high_effort
            statistics, seen = collect_statistics(
                source, watched, feeds, folder, progress, sample_rows=bool(rows), workers=workers, watcher=watcher
            )
            baseline = baseline or seen
        elif watcher and not is_watched:
            StagedRun(source, feeds, folder=folder, progress=progress, workers=workers, watcher=watcher).run()
        baseline = baseline or Baseline.of(source, feeds[:CHECKED_SAMPLES], folder, progress, watcher)
    if layers and options.save_stats is not None:
        save_statistics(Path(options.save_stats), statistics or {}, planned.candidates, watcher)
    ranges, notes = {}, list[str]()
    if statistics:
        statistics, notes = with_borrowed(statistics, layers)
    if needs_ranges and watcher:
        if not watcher.seen:
            watch_made_up_inputs(watcher, layers, statistics or {}, folder, progress)
            notes.append(_MADE_UP if watcher.seen else _UNCHECKED)
        ranges = watcher.seen
    return CalibratedModel(
        source,
        find_groups(layers),
        statistics,
        feeds,
        baseline,
        plan.high_effort,
        folder,
        progress,
        workers,
        ranges,
        notes,
    )
