"""This module finds the cheapest mix of schemes that meets a budget."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from mixq_onnx.metrics.outputs import OutputMetrics
from mixq_onnx.ops.weights import GROUP_SIZES
from mixq_onnx.quantization.budget import Budget
from mixq_onnx.quantization.calibrated_model import CalibratedModel
from mixq_onnx.quantization.calibration.statistics import ColumnStats
from mixq_onnx.quantization.planned_layers import PlannedLayers
from mixq_onnx.quantization.planning.allocation import Option, upgrades
from mixq_onnx.quantization.planning.choice import Choice, is_count
from mixq_onnx.quantization.planning.estimate import Estimator
from mixq_onnx.quantization.planning.experts import as_stored, spokesmen, units
from mixq_onnx.quantization.planning.groups import Group
from mixq_onnx.quantization.quantizer import Candidate
from mixq_onnx.quantization.sensitivity import sensitivities
from mixq_onnx.support.errors import BudgetError
from mixq_onnx.support.progress import tracked

_COUNTS = (0, 16, 32, 64, 128)
# Over decode, batch and prefill, a weight-only layer takes about 3/16 of fp16's time more than one with INT8 tokens
# (docs/performance.md). That counts like so many more bits.
_FLOAT_PRODUCT_BITS = 3
_AIM, _CLOSE_ENOUGH = 0.9, 0.8  # shares of the budget. The rest is a margin for other data.
_TRIES = 4


def meet_budget(
    calibrated: CalibratedModel,
    budget: Budget,
    allowed: Sequence[Choice],
    planned: PlannedLayers,
    build: Callable[[Mapping[str, Choice]], Candidate],
) -> Candidate:
    """Return the cheapest candidate found. Layers that calibration never reached keep their planned choice."""
    asked = planned.plan.choices
    own = {key: [asked[key]] for key in planned.heads}
    seen = calibrated.reached_groups()
    worth = sensitivities(calibrated, seen, budget.spent)
    together = units(seen)
    menus = [
        _mixture_menu(calibrated, unit, seen, allowed, worth[unit[0]])
        if unit[0][0].expert
        else _menu(calibrated, unit[0], seen[unit[0]], own.get(unit[0][0].key, allowed), worth[unit[0]])
        for unit in tracked(together, "Estimating each scheme's error", len(together), calibrated.progress)
    ]
    ladder = list(upgrades(menus))
    predicted = [sum(option.error for option in rung) for rung in ladder]

    # The prediction orders the rungs well, but is off by a factor, which each try measures anew.
    failed, passed, best, factor, tries = -1, len(ladder), None, 1.0, 0
    while failed + 1 < passed:
        rungs = range(failed + 1, passed)
        rung = next((rung for rung in rungs if predicted[rung] * factor <= _AIM), rungs[-1])
        rung, tries = rungs[-1] if tries >= _TRIES else rung, tries + 1
        options = zip(together, ladder[rung], strict=True)
        chosen = {layer.key: option.choice for unit, option in options for group in unit for layer in group}
        built = build({**asked, **chosen})
        if (spent := budget.spent(built.errors)) <= 1:
            passed, best = rung, built
        else:
            failed = rung
        if best and (_CLOSE_ENOUGH <= spent <= 1 or tries >= _TRIES):
            break
        factor = spent / predicted[rung] if predicted[rung] else factor
    if best is None:
        most_exact = {unit[0]: option for unit, option in zip(together, ladder[-1], strict=True)}
        raise BudgetError(_why_not(budget, built.errors, most_exact))
    return best


def _menu(
    calibrated: CalibratedModel, group: Group, stats: ColumnStats, allowed: Sequence[Choice], worth: float
) -> list[Option]:
    """Return each option's cost in bits, and its predicted share of the budget."""
    estimator = Estimator(group, stats, high_effort=calibrated.high_effort)
    k, weights, menu = group[0].k, sum(layer.n * layer.k for layer in group), []
    for choice in allowed:
        counts = [min(choice.outliers, k - 1)] if is_count(choice.outliers) else [n for n in _COUNTS if n < k]
        extra = 0 if choice.op.rows else _FLOAT_PRODUCT_BITS * weights
        for size in GROUP_SIZES if choice.grouped and choice.group_size is None else [choice.group_size]:
            options = estimator.options(replace(choice, group_size=size), counts)
            menu += [Option(option.choice, option.cost + extra, option.error * worth) for option in options]
    return menu


def _mixture_menu(
    calibrated: CalibratedModel,
    unit: Sequence[Group],
    seen: Mapping[Group, ColumnStats],
    allowed: Sequence[Choice],
    worth: float,
) -> list[Option]:
    """Return the options that all layers of a mixture can have together, as a few of each side predict them."""
    asked = [group for groups in spokesmen(unit, seen).values() for group in groups]
    stored = [replace(as_stored(choice, unit[0][0]), group_size=choice.group_size) for choice in allowed]
    alike: dict[Choice, list[Option]] = defaultdict(list)
    for group in asked:
        for option in _menu(calibrated, group, seen[group], list(dict.fromkeys(stored)), worth):
            count = len(option.choice.outliers) if isinstance(option.choice.outliers, tuple) else 0
            alike[replace(option.choice, outliers=count)].append(option)
    common = {choice: options for choice, options in alike.items() if len(options) == len(asked)} or alike
    return [
        Option(choice, len(unit) * fmean(x.cost for x in options), len(unit) * fmean(x.error for x in options))
        for choice, options in common.items()
    ]


def _why_not(budget: Budget, errors: Sequence[OutputMetrics], most_exact: Mapping[Group, Option]) -> str:
    worst = sorted(most_exact, key=lambda group: -most_exact[group].error)[:3]
    names = ", ".join(f"'{layer.key}'" for group in worst for layer in group[:3])
    return (
        f"{budget} can't be met: the most exact choice gives {budget.describe(errors)} on samples kept out of "
        f"calibration. Nothing was written. Allow more error, or --exclude the layers that cost most: {names}."
    )
