"""From what is asked for each layer, and what calibration saw, to all that packing needs."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mixq_onnx.calibration.statistics import ColumnStats, Statistics
from mixq_onnx.ops.dynamic import SPARE_SLOTS
from mixq_onnx.tuning.choice import Choice, Columns
from mixq_onnx.tuning.columns import count_that_pays, rank_by_input, rank_by_weight
from mixq_onnx.tuning.groups import Group, group_stats


@dataclass(frozen=True, eq=False)
class Recipe:
    choice: Choice
    columns: Columns
    gain: np.ndarray | float = 1.0
    threshold: float = 0.0
    """For outliers found at run time."""


Recipes = dict[str, Recipe]
"""By layer key."""


def make_recipes(groups: Sequence[Group], choices: Mapping[str, Choice], statistics: Statistics) -> Recipes:
    recipes = {}
    for group, choice in _alike(groups, choices):
        stats = group_stats(group, statistics)
        recipe = Recipe(choice, _columns(group, choice, stats))
        if stats and choice.dynamic_outliers:
            recipe = replace(recipe, threshold=_threshold(stats, recipe))
        unreached = replace(recipe, choice=choice.in_scheme(choice.traits.weight_only))
        recipes |= {layer.key: recipe if layer.key in statistics else unreached for layer in group}
    return recipes


def _alike(groups: Sequence[Group], choices: Mapping[str, Choice]) -> list[tuple[Group, Choice]]:
    """The groups, split where a plan asks different things of one group's layers."""
    parts = defaultdict(list)
    for index, group in enumerate(groups):
        for layer in group:
            parts[index, choices[layer.key]].append(layer)
    return [(tuple(part), choice) for (_, choice), part in parts.items()]


def _columns(group: Group, choice: Choice, stats: ColumnStats | None) -> Columns:
    if isinstance(choice.outliers, tuple):
        return choice.outliers
    if stats is None and choice.outliers in ("auto", 0):
        return ()
    ranked = rank_by_input(stats) if stats else rank_by_weight(group)
    count = count_that_pays(group, choice, stats, ranked) if stats and choice.outliers == "auto" else choice.outliers
    return tuple(sorted(ranked[: min(int(count), len(ranked) - 1)].tolist()))


def _threshold(stats: ColumnStats, recipe: Recipe) -> float:
    """Calibration itself would fill at most half of the slots. The very largest peak would let one freak token hide
    every outlier that is smaller."""
    peaks = np.sort(np.delete(stats.peak * recipe.gain, recipe.columns))[::-1]
    return float(peaks[min(SPARE_SLOTS // 2, len(peaks) // 2)])
