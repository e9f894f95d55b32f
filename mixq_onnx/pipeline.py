"""This module lists the steps of quantizing one graph, in order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from mixq_onnx.data.feeds import Feeds
from mixq_onnx.data.inputs import Input
from mixq_onnx.data.roles import has_cache
from mixq_onnx.execution.verification.rewrites import expand_checked, round_tables_checked, verify
from mixq_onnx.execution.verification.verifier import Verifier
from mixq_onnx.graph.annotations import fix_annotations
from mixq_onnx.graph.defaults import require_inputs, settings
from mixq_onnx.graph.load import ModelSource, load_model
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.graph.save import record_version, save_model
from mixq_onnx.passes.attention.report import require_fused
from mixq_onnx.passes.base import Match, Outcome
from mixq_onnx.passes.experts.take import take_experts
from mixq_onnx.passes.generation.int8_cache import quantize_caches
from mixq_onnx.passes.normalize.expand import FOR_QUANTIZING
from mixq_onnx.passes.order import cleaned, fuse, fuse_attention, quantize_embeddings
from mixq_onnx.quantization.against_source import find_lost_numbers, rebase
from mixq_onnx.quantization.calibrated_model import CalibratedModel, calibrate
from mixq_onnx.quantization.calibration.cache_scales import find_caches, measure_scales
from mixq_onnx.quantization.converted_source import ConvertedSource
from mixq_onnx.quantization.destinations import checked_destinations
from mixq_onnx.quantization.notes import on_experts
from mixq_onnx.quantization.options import Options
from mixq_onnx.quantization.planned_layers import plan_layers
from mixq_onnx.quantization.planning.choice import Choice
from mixq_onnx.quantization.planning.noisy_heads import refine_noisy_heads
from mixq_onnx.quantization.planning.plan import write_plan
from mixq_onnx.quantization.planning.recipes import make_recipes
from mixq_onnx.quantization.planning.selection import large_bytes
from mixq_onnx.quantization.quantizer import Candidate, quantize_layers
from mixq_onnx.quantization.search import meet_budget
from mixq_onnx.quantization.sensitivity import high_effort
from mixq_onnx.result import Quantization, summarize
from mixq_onnx.sources.pairs import record_task
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import StrPath
from mixq_onnx.support.parallel import one_blas_thread
from mixq_onnx.support.progress import Progress

ReadFeeds = Callable[[Model, Progress], Feeds]
"""It reads the user's data as samples for a graph."""


@one_blas_thread()
def quantize(
    model: ModelSource,
    output: StrPath | None,
    options: Options,
    read_feeds: ReadFeeds | None,
    inputs: Sequence[Path],
    progress: Progress,
    *,
    is_part: bool = False,
    task: str | None = None,
) -> Quantization:
    """Quantize one graph. No output may replace one of the `inputs`. With attention alone, no layer is planned.

    A graph that `is_part` of a model of several is written even if there is nothing to replace in it. `task` is only
    recorded.
    """
    loaded = load_model(model)
    destinations = checked_destinations(loaded, output, options, inputs)
    original, feeds = _read_inputs(loaded, read_feeds, progress)
    verifier_for = partial(Verifier, sample=feeds[0] if len(feeds) else None, right_padded=options.right_padded)
    expanded, verifier = expand_checked(original, FOR_QUANTIZING, verifier_for)
    standard = fix_annotations(expanded.model)
    source, mixtures, on_gates = take_experts(standard)
    planned = plan_layers(source, options, is_part=is_part)
    notes = (*expanded.notes, *on_gates, *on_experts(mixtures, planned.layers, planned.plan.choices))
    converted = ConvertedSource(standard, planned.layers, options.dtype)
    converted.check(planned.plan.choices.values())  # A failure here or in the next step shows before the long work.
    if planned.layers and options.remove_padding:
        fuse_attention(source, options.for_attention)
    has_no_cache = is_part and not has_cache(value.name for value in source.inputs)
    caches = find_caches(source) if options.cache == "int8" and not has_no_cache else []
    calibrated = calibrate(source, planned, feeds, options, destinations.scratch, progress)
    scales = measure_scales(source, caches, calibrated.feeds, destinations.scratch, progress) if caches else {}
    if expanded.model is not original:
        calibrated, more = rebase(calibrated, original)
        notes += more
    heads = [layer for layer in planned.layers if layer.key in planned.heads]
    choices, on_heads = refine_noisy_heads(heads, planned.plan.choices, calibrated.statistics or {})
    planned, notes = replace(planned, plan=replace(planned.plan, choices=choices)), (*notes, *on_heads)
    effort = high_effort(calibrated, planned.plan, options)

    def build(choices: Mapping[str, Choice]) -> Candidate:
        recipes = make_recipes(calibrated.groups, choices, calibrated.statistics, effort, progress, calibrated.workers)
        unquantized, layers = converted.for_choices((recipe.choice for recipe in recipes.values()), calibrated.ranges)
        plain, stored = quantize_layers(calibrated, unquantized, layers, list(choices), recipes, verifier.watched)
        progress("Checking the result", 0, 1)
        fused = fuse(plain) if stored and options.fuse else Outcome(plain)
        final = fuse_attention(fused.model, options.for_attention)
        verified, probes = verify(verifier, layers, plain, fused, final, options.for_attention)
        if not (stored or is_part):
            require_fused(verified.matches, source.name)
        tables = Outcome[Match](verified.model)
        if planned.plan.int8_embeddings:
            least, folder = large_bytes(unquantized), destinations.scratch
            tables = round_tables_checked(
                partial(quantize_embeddings, verified.model, least_bytes=least, replaced=layers, folder=folder),
                lambda rounded: verifier.verdict(rounded, layers, verified.matches, rounded_tables=True).fault,
            )
        progress("Checking the result", 1, 1)
        verifier.drop_weights()  # Measuring the error is the peak of memory.
        result = quantize_caches(tables.model, scales)
        errors = calibrated.baseline.measure(result) if calibrated.baseline else ()
        finished = verified._replace(model=record_task(record_version(result), task))
        return Candidate(finished, probes, stored, recipes, errors, tables.matches)

    budget = planned.budget
    best = meet_budget(calibrated, budget, options.allowed, planned, build) if budget else build(planned.plan.choices)
    _require_numbers(best, calibrated, verifier)
    files = save_model(best.verified.model, destinations.model, progress) if destinations.model else ()
    if plan_file := destinations.plan if planned.layers else None:
        write_plan(plan_file, planned.plan, best.recipes, planned.candidates)
    return summarize(loaded, planned, calibrated, best, files, plan_file, notes)


def _read_inputs(loaded: Model, read_feeds: ReadFeeds | None, progress: Progress) -> tuple[Model, Feeds]:
    """Return the samples, and the prepared model in which its settings, and whatever the samples set, must be fed."""
    model = cleaned(prepare(loaded))
    feeds = read_feeds(model, progress) if read_feeds else Feeds((), ())
    unset = set(settings(loaded)) - set(feeds.names)
    if len(feeds):
        defaults = [replace(Input.of(v), optional=True, default=read) for v, read in model.defaults if v.name in unset]
        feeds = replace(feeds, inputs=[*feeds.inputs, *defaults])
    return require_inputs(model, {*feeds.names, *unset}), feeds


def _require_numbers(result: Candidate, calibrated: CalibratedModel, verifier: Verifier) -> None:
    """Refuse a result that gives NaN or infinity where its source doesn't: on the samples, or else on the probes."""
    model, baseline = result.verified.model, calibrated.baseline
    if baseline:
        place = any(metrics.problem for metrics in result.errors) and find_lost_numbers(baseline, model)
    else:
        place = verifier.find_lost_numbers(model, result.verified.matches)
    if place:
        raise MixQError(
            f"{model.name} gives NaN or infinity where its source doesn't, so nothing was written: {place}. "
            "A 16-bit value may overflow: try another --dtype, or --exclude the layer before it."
        )
