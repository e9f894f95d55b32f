"""This module measures what an error in each group costs at the model's output, by adding noise to one at a time."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx import GraphProto, TensorProto, helper

from mixq_onnx.data import Feed, Feeds
from mixq_onnx.data.feeds import Sample
from mixq_onnx.data.inputs import Input
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.widen import widen
from mixq_onnx.metrics.outputs import OutputMetrics
from mixq_onnx.passes.experts.spell import spell_float_experts
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.quantization.budget import output_error
from mixq_onnx.quantization.calibrated_model import CalibratedModel
from mixq_onnx.quantization.calibration.calibrate import Baseline
from mixq_onnx.quantization.calibration.runner import StagedRun, room
from mixq_onnx.quantization.calibration.statistics import ColumnStats
from mixq_onnx.quantization.calibration.taps import product_of
from mixq_onnx.quantization.options import Options
from mixq_onnx.quantization.planning.columns import rank_by_input
from mixq_onnx.quantization.planning.experts import units
from mixq_onnx.quantization.planning.groups import Group, finite_parts, working_bytes
from mixq_onnx.quantization.planning.plan import Plan
from mixq_onnx.quantization.planning.recipes import Sensitivities
from mixq_onnx.support.parallel import Workers
from mixq_onnx.support.progress import tracked

_NOISE = 0.05  # of a channel's typical weight: between what 4 and 8 bits do
_QUIET_COLUMNS = 16  # the largest, which nearly every choice keeps in float
_TOKENS, _MOST_SAMPLES = 256, 32
_BATCH_BYTES = 1 << 30  # of outputs that wait on disk
_MOST_PROBES = 32  # in one run, whose activations wait there too
_NONE = -1


@dataclass(frozen=True)
class _Probe:
    number: int
    noisy: np.ndarray  # [K], 0 or 1


def high_effort(calibrated: CalibratedModel, plan: Plan, options: Options) -> Sensitivities | None:
    """Return what high effort adds to planning, if the plan asks for it."""

    def by_layer() -> dict[str, float]:
        if options.plan:  # A plan from a file is replayed without measuring, so all its layers count the same.
            return {}
        reached = calibrated.reached_groups().items()
        body = {group: stats for group, stats in reached if not (group[0].is_head or group[0].expert)}
        found = sensitivities(calibrated, body, output_error)
        return {layer.key: value for group, value in found.items() for layer in group}

    return by_layer if plan.high_effort else None


def sensitivities(
    calibrated: CalibratedModel, seen: Mapping[Group, ColumnStats], spent: Callable[[Sequence[OutputMetrics]], float]
) -> dict[Group, float]:
    """Return for each group what `spent` rises by for each unit of the `Estimator`'s error.

    The experts of a mixture are probed together, or else the time would grow with the square of their number.
    """
    together = units(seen)
    probes = {group: _Probe(number, _noisy(seen[group])) for number, unit in enumerate(together) for group in unit}
    rows = np.median([max(seen[group].rows for group in unit) for unit in together] or [1])
    count = min(math.ceil(_TOKENS * len(calibrated.feeds) / max(rows, 1)), _MOST_SAMPLES)
    feeds = calibrated.feeds.spaced(count)
    measured = _errors(calibrated, probes, len(together), feeds)
    errors = tracked(measured, "Measuring sensitivity", len(together), calibrated.progress)
    found: dict[Group, float] = {}
    for unit, metrics in zip(together, errors, strict=True):
        added = _NOISE**2 * sum(float(seen[x].share @ probes[x].noisy) / max(seen[x].rows, 1) for x in unit)
        found |= dict.fromkeys(unit, spent(metrics) / added if added else 0.0)
    # No effect means that these few samples missed the group, and an endless one that the noise broke the output.
    usable = [value for value in found.values() if 0 < value < math.inf] or [1.0]
    return {group: min(value, max(usable)) or float(np.median(usable)) for group, value in found.items()}


def _noisy(stats: ColumnStats) -> np.ndarray:
    noisy = np.ones(len(stats.share), np.float32)
    noisy[rank_by_input(stats)[: min(_QUIET_COLUMNS, len(noisy) // 4)]] = 0
    return noisy


def _errors(
    calibrated: CalibratedModel, probes: Mapping[Group, _Probe], count: int, feeds: Feeds
) -> Iterator[tuple[OutputMetrics, ...]]:
    """Yield the errors for each of `count` numbers. Many share a run, so that the weights are read once for all."""
    model, switch = _with_switch(calibrated.source, probes, calibrated.workers)

    def read(sample: int, number: int) -> Feed:
        return feeds[sample] | {switch.name: np.array([number], np.int64)}

    def run(numbers: Sequence[int]) -> StagedRun:
        samples = [Sample(feeds.origin(i), partial(read, i, number)) for number in numbers for i in range(len(feeds))]
        return StagedRun(
            model, Feeds(samples, [*feeds.inputs, switch]), keep=len(samples), folder=calibrated.folder
        ).run()

    quiet = run([_NONE])
    baseline = Baseline(quiet, feeds, calibrated.folder, calibrated.progress)
    size = sum(getattr(value, "nbytes", 0) for i in range(len(feeds)) for value in quiet.outputs(i).values())
    step = min(max(1, _BATCH_BYTES * room() // max(size, 1)), _MOST_PROBES)
    for start in range(0, count, step):
        noisy = run(numbers := range(count)[start : start + step])
        for first in range(0, len(numbers) * len(feeds), len(feeds)):
            yield baseline.errors(model, noisy, first)


def _with_switch(source: Model, probes: Mapping[Group, _Probe], workers: Workers) -> tuple[Model, Input]:
    """Return the model in fp32, with one more input: the number of the probe that is on."""
    editor = Editor(widen(spell_float_experts(source), [TensorProto.FLOAT16, TensorProto.BFLOAT16]))
    switch = helper.make_tensor_value_info(editor.names.fresh("probe"), TensorProto.INT64, [1])
    editor.graph.input.append(switch)
    layers = {layer: probe for group, probe in probes.items() for layer in group}
    measured = workers.map(_channel_sizes, layers, lambda layer: working_bytes([layer]))
    for (layer, probe), sizes in zip(layers.items(), measured, strict=True):
        _add_noise(editor, layer, probe, sizes, switch.name)
    return editor.settle(), Input.of(switch)


def _channel_sizes(layer: Layer) -> np.ndarray:
    squares = [np.einsum("nk,nk->n", part, part, dtype=np.float64) for part in finite_parts(layer)]
    return np.sqrt(np.concatenate(squares) / layer.k)


def _add_noise(editor: Editor, layer: Layer, probe: _Probe, sizes: np.ndarray, switch: str) -> None:
    """Add (input * noisy) @ random * channel size to the layer's product, if the probe is on."""
    exact, add = editor.release(layer.product), editor.builder("noise")

    def branch(output: str) -> GraphProto:
        result = helper.make_tensor_value_info(output, TensorProto.FLOAT, None)
        graph = helper.make_graph(add.nodes, output, [], [result])
        add.nodes.clear()
        return graph

    # Each row is a stretch of one random vector. From opset 22 on, ONNX Runtime's CPU provider has no RandomUniform.
    draws = np.random.default_rng(zlib.crc32(layer.key.encode())).uniform(-(3**0.5), 3**0.5, layer.k + layer.n)
    # The switch equals the probe's number here. Reading it keeps the runtime from building every matrix as it loads.
    starts = add("Add", add("Cast", switch, to=TensorProto.INT32), np.arange(layer.k, dtype=np.int32) - probe.number)
    places = add("Add", add("Reshape", starts, [-1, 1]), np.arange(layer.n, dtype=np.int32))
    random = add("Gather", draws.astype(np.float32), places)
    noise = product_of(add, layer, add("Mul", random, probe.noisy[:, None]), after=("Mul", _NOISE * sizes))
    on, off = branch(add("Add", exact, noise)), branch(add("Identity", exact))
    is_on = add("Equal", switch, np.array([probe.number], np.int64))
    add("If", is_on, outputs=[layer.product], then_branch=on, else_branch=off)
    editor.insert(editor.flow.producer[layer.product], add.nodes)
