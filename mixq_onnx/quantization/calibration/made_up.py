"""This module finds the ranges of a model's values when there is no data, by running it on inputs that are made up."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from mixq_onnx.data.feeds import Feed, Feeds, Sample
from mixq_onnx.data.inputs import Input
from mixq_onnx.data.roles import Role, role_of
from mixq_onnx.execution.verification.probes import Form, Probe, Probes
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.walk import RESHAPES, is_op
from mixq_onnx.passes.fp16.ranges import LARGE, has_large_product
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.quantization.calibration.runner import StagedRun
from mixq_onnx.quantization.calibration.statistics import ColumnCollector, Statistics
from mixq_onnx.quantization.calibration.watcher import RangeWatcher
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.progress import Progress

_TEXTS = Form(4, 48, None)
_MARGIN = 8.0
"""A model that overflows even on made-up inputs gets this much more room everywhere."""


def watch_made_up_inputs(
    watcher: RangeWatcher, layers: Sequence[Layer], statistics: Statistics, folder: Path | None, progress: Progress
) -> None:
    """Show the watcher a few probes. It sees nothing if the model runs none of them.

    If `statistics` say that real data took a layer's input near fp16's limit, every range is scaled up to match.
    """
    editor, inputs = Editor(watcher.model), [Input.of(value) for value in watcher.model.inputs]
    peaks = {key: peak for key, stats in statistics.items() if (peak := float(stats.peak.max())) > LARGE}
    large = [layer for layer in layers if layer.key in peaks]
    for probes in _attempts(editor):
        feeds = Feeds([Sample(probe.description, probe.feed.copy) for probe in probes], inputs)
        run = StagedRun(watcher.model, feeds, large, folder=folder, progress=progress, title="Probing", watcher=watcher)
        with suppress(MixQError):  # The summary has a note if no attempt runs.
            shown = {
                layer.key: seen.stats.peak.max() for group, seen in run.collect(ColumnCollector) for layer in group
            }
            factor = max([1.0, *(peaks[key] / float(peak) for key, peak in shown.items() if peak)])
            factor *= _MARGIN if large or has_large_product(editor, watcher.seen) else 1
            watcher.merge({name: (low * factor, high * factor) for name, (low, high) in watcher.seen.items()})
            return
        watcher.seen.clear()


def _attempts(editor: Editor) -> Iterator[list[Probe]]:
    """Yield sets of probes, each more cautious than the last, since a model may not take all that it declares."""
    probes = Probes.of(editor.model, None, (), right_padded=True)
    by_form = [found for form in (*probes.forms(), _TEXTS) if (found := list(probes.attempts(form)))]
    for forms, attempt in ((by_form, 0), (by_form[:-1], -1), (by_form[:1], -1)):
        if forms:
            yield [replace(each[attempt], feed=_with_varied_tokens(editor, each[attempt].feed)) for each in forms]


def _with_varied_tokens(editor: Editor, feed: Feed) -> Feed:
    """Special tokens and common ones bring the largest values, and most vocabularies begin with those."""
    random, varied = np.random.default_rng(0), {}
    for name, ids in feed.items():
        holds_tokens = role_of(name) in (Role.IDS, Role.DECODER_IDS, None) and ids.dtype.kind == "i" and ids.ndim
        if holds_tokens and ids.size and (count := min(_table_sizes(editor, name), default=0)):
            rows = (count ** random.random(ids.shape)).astype(ids.dtype).reshape(-1, ids.shape[-1]) - 1
            special = np.arange(len(rows))
            rows[:, -1], rows[:, 0] = (special + 1) % count, special % count
            varied[name] = rows.reshape(ids.shape)
    return feed | varied


def _table_sizes(editor: Editor, ids: str) -> Iterator[int]:
    """Yield the number of rows of each table in which these integers are looked up."""
    for node in editor.flow.readers[ids]:
        if is_op(node, "Gather") and node.input[0] in editor.constants:
            yield editor.constants.describe(node.input[0])[0][0]
        elif is_op(node, *RESHAPES, "Cast", "Identity") and node.input[0] == ids:
            yield from _table_sizes(editor, node.output[0])
