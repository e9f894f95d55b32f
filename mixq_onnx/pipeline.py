"""This module lists the steps of quantizing one graph, in order."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from mixq_onnx.data.feeds import Feeds
from mixq_onnx.graph.annotations import mended
from mixq_onnx.graph.defaults import requiring
from mixq_onnx.graph.load import ModelSource, load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.graph.save import save_model
from mixq_onnx.passes.attention.report import require_fused
from mixq_onnx.passes.base import Match, Outcome
from mixq_onnx.passes.order import fuse, fuse_attention, normalized, quantize_embeddings
from mixq_onnx.quantization.calibrated_model import calibrate
from mixq_onnx.quantization.converted_source import ConvertedSource
from mixq_onnx.quantization.destinations import checked_destinations
from mixq_onnx.quantization.options import Options
from mixq_onnx.quantization.planned_layers import plan_layers
from mixq_onnx.quantization.planning.choice import Choice
from mixq_onnx.quantization.planning.plan import write_plan
from mixq_onnx.quantization.planning.recipes import make_recipes
from mixq_onnx.quantization.planning.selection import LARGE_SHARE
from mixq_onnx.quantization.quantizer import Candidate, quantize_layers
from mixq_onnx.quantization.search import meet_budget
from mixq_onnx.quantization.sensitivity import high_effort
from mixq_onnx.result import Quantization, summarize
from mixq_onnx.support.files import StrPath
from mixq_onnx.support.parallel import one_blas_thread
from mixq_onnx.support.progress import Progress
from mixq_onnx.verification.rewrites import verify
from mixq_onnx.verification.verifier import Verifier


@one_blas_thread()
def quantize(
    model: ModelSource, output: StrPath | None, options: Options, inputs: Sequence[Path], progress: Progress
) -> Quantization:
    """Quantize one graph. No output may replace one of the `inputs`. With attention alone, no layer is planned."""
    loaded = load_model(model)
    destinations = checked_destinations(loaded, output, options, inputs)
    source = mended(normalized(prepare(loaded)))
    feeds = options.calib(source, progress) if options.calib else Feeds((), ())
    source = requiring(source, feeds.names)
    planned = plan_layers(source, options)
    converted = ConvertedSource(source, planned.layers, options.dtype)
    converted.holding(planned.plan.choices.values())  # A failure here or in the next step shows before the long work.
    if planned.layers and options.remove_padding:
        fuse_attention(source, options.for_attention)
    calibrated = calibrate(source, planned, feeds, options, destinations.scratch, progress)
    effort = high_effort(calibrated, planned.plan, options)
    verifier = Verifier(loaded, source, feeds, right_padded=options.right_padded)

    def build(choices: Mapping[str, Choice]) -> Candidate:
        recipes = make_recipes(calibrated.groups, choices, calibrated.statistics, effort, progress, calibrated.workers)
        unquantized, layers = converted.holding(recipe.choice for recipe in recipes.values())
        plain, stored = quantize_layers(calibrated, unquantized, layers, list(choices), recipes, verifier.watched)
        progress("Checking the result", 0, 1)
        fused = fuse(plain) if stored and options.fuse else Outcome(plain)
        final = fuse_attention(fused.model, options.for_attention)
        verified, probes = verify(verifier, layers, plain, fused, final, options.for_attention)
        progress("Checking the result", 1, 1)
        if not stored:
            require_fused(verified.matches, source.name)
        tables = Outcome[Match](verified.model)
        if planned.plan.int8_embeddings:
            tables = quantize_embeddings(verified.model, LARGE_SHARE * unquantized.size, layers, destinations.scratch)
        errors = calibrated.baseline.measure(tables.model) if calibrated.baseline else ()
        return Candidate(verified._replace(model=tables.model), probes, stored, recipes, errors, tables.matches)

    budget = planned.budget
    best = meet_budget(calibrated, budget, options.allowed, planned, build) if budget else build(planned.plan.choices)
    files = save_model(best.verified.model, destinations.model, progress) if destinations.model else ()
    if plan_file := destinations.plan if planned.layers else None:
        write_plan(plan_file, planned.plan, best.recipes, planned.candidates)
    return summarize(loaded, planned, calibrated, best, files, plan_file)
