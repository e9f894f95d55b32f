"""This step finds a model's layers, and settles what is asked for each."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mixq_onnx.graph.model import Model
from mixq_onnx.passes.linear.find import ALREADY_QUANTIZED, find_layers
from mixq_onnx.passes.linear.layer import Layer, Skipped
from mixq_onnx.quantization.budget import Budget
from mixq_onnx.quantization.options import Options
from mixq_onnx.quantization.planning.plan import EFFORTS, Plan, load_plan
from mixq_onnx.quantization.planning.selection import by_layer, select
from mixq_onnx.support.errors import MixQError


@dataclass(frozen=True)
class PlannedLayers:
    plan: Plan
    layers: Sequence[Layer] = ()
    """Those to quantize. There are none if only attention is fused, or in a graph that is only carried along."""
    skipped: Sequence[Skipped] = ()
    candidates: Sequence[Layer] = ()
    """All that could be quantized."""
    budget: Budget | None = None
    heads: Sequence[str] = ()
    """The keys of the heads that have a scheme of their own, which a budget keeps."""


def plan_layers(source: Model, options: Options, *, is_part: bool = False) -> PlannedLayers:
    """Choose the layers by the options or by their plan file. Raise if there are none, or too little data for them.

    A graph that `is_part` of a model of several may have none, as an embedding graph has.
    """
    found = [] if options.attention_alone else find_layers(source)
    candidates = [layer for layer in found if isinstance(layer, Layer)]
    if options.attention_alone or (options.for_attention and not candidates and not is_part):
        return PlannedLayers(Plan({}, EFFORTS[0], hold_out=False))
    if options.plan is None:
        found = select(
            found,
            source,
            include=options.include,
            exclude=options.exclude,
            quantize_head=options.quantize_head,
            float_embeddings=options.float_embeddings,
            has_data=options.calib is not None or options.stats is not None,
        )
        chosen = [layer for layer in found if isinstance(layer, Layer)]
        heads = {layer.key: options.for_head for layer in chosen if layer.is_head and not options.quantize_head}
        choices = {layer.key: heads.get(layer.key, options.allowed[0]) for layer in chosen}
        int8_embeddings = not (options.float_embeddings or options.include)
        plan = Plan(choices, options.effort or EFFORTS[0], bool(options.budget), int8_embeddings)
    else:
        plan, heads = load_plan(Path(options.plan), candidates, source.name), {}
        found = plan.select(found)
    layers = [layer for layer in found if isinstance(layer, Layer)]
    skipped = by_layer((layer for layer in found if isinstance(layer, Skipped)), source)
    if not layers and is_part:
        return PlannedLayers(Plan({}, EFFORTS[0], False, plan.int8_embeddings), skipped=skipped)
    if not layers:
        raise no_layer_error(source.name, skipped)
    _check_data(plan, options.budget, has_samples=options.calib is not None, has_statistics=options.stats is not None)
    return PlannedLayers(plan, layers, skipped, candidates, options.budget, tuple(heads))


def no_layer_error(model: str, skipped: Sequence[Skipped]) -> MixQError:
    reasons = Counter(layer.reason for layer in skipped)
    listed = "; ".join(f"{reason}: {count}" for reason, count in reasons.items())
    state = "is already quantized, and has no other layer" if ALREADY_QUANTIZED in reasons else "has no layer"
    return MixQError(f"{model} {state} to quantize ({listed or 'it has no MatMul or Gemm'})")


def _check_data(plan: Plan, budget: Budget | None, *, has_samples: bool, has_statistics: bool) -> None:
    if (budget or plan.high_effort) and (has_statistics or not has_samples):
        instead, alone = (", which --stats can't stand in for", " alone") if has_statistics else ("", "")
        raise MixQError(f"{budget or 'high effort'} runs the model on samples{instead}: pass --calib DATA{alone}")
    for choice in plan.choices.values():
        needs_data = choice.dynamic_outliers or (choice.op.rows and not isinstance(choice.outliers, tuple))
        if needs_data and not (has_samples or has_statistics):
            raise MixQError(
                f"calibrating {choice.scheme} needs samples of real input: pass --calib DATA, or --stats FILE. "
                f"--scheme {choice.weight_only().scheme} needs none."
            )
