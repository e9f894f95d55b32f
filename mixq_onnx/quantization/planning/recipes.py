"""This module turns what is asked for each layer, and what calibration saw, into the recipe that packing needs."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import median_low

import numpy as np

from mixq_onnx.ops.dynamic import SPARE_SLOTS
from mixq_onnx.quantization.calibration.statistics import ColumnStats, Statistics
from mixq_onnx.quantization.planning.allocation import Option, upgrades
from mixq_onnx.quantization.planning.choice import Choice, Columns
from mixq_onnx.quantization.planning.columns import (
    count_that_pays,
    first_columns,
    pool_limit,
    pooled_bits,
    possible_counts,
    rank_by_input,
    rank_by_weight,
)
from mixq_onnx.quantization.planning.estimate import Estimator
from mixq_onnx.quantization.planning.experts import as_stored, spokesmen, units
from mixq_onnx.quantization.planning.groups import Group, group_stats, working_bytes
from mixq_onnx.quantization.planning.rotated_columns import Balance
from mixq_onnx.quantization.planning.schemes import is_coarse
from mixq_onnx.support.parallel import Workers
from mixq_onnx.support.progress import Progress, tracked

_TRUST = 0.7  # A sensitivity comes from few tokens, so it counts with this power and not in full.


Sensitivities = Callable[[], Mapping[str, float]]
"""High effort's measurement of what an error in each layer costs at the model's output, by key."""


@dataclass(frozen=True, eq=False)
class Recipe:
    choice: Choice
    columns: Columns
    gain: np.ndarray | float = 1.0
    threshold: float = 0.0
    """For outliers found at run time."""
    mean: np.ndarray | None = None
    """The mean input, if the bias is to take off the error that rounding the weights gives for it."""
    stats: ColumnStats | None = None
    """Those of the input, if rounding is to make up for its errors by them."""


Recipes = dict[str, Recipe]
"""By layer key."""


@dataclass(frozen=True, eq=False)
class _Part:
    """A part is the layers of a group that store their weights alike. Only an edited plan splits a group."""

    layers: Group
    choice: Choice
    stats: ColumnStats | None


def make_recipes(
    groups: Sequence[Group],
    choices: Mapping[str, Choice],
    statistics: Statistics | None,
    sensitivities: Sensitivities | None,
    progress: Progress,
    workers: Workers,
) -> Recipes:
    """`statistics` is None if there is no data, and `sensitivities` at normal effort."""
    high_effort = sensitivities is not None
    choices = {layer.key: as_stored(choices[layer.key], layer) for group in groups for layer in group}
    parts = _parts(groups, choices, statistics or {})
    shared = _share_outliers(parts, sensitivities, progress, workers) if sensitivities else {}
    shared |= _count_for_experts(parts, high_effort=high_effort)
    recipes = {}
    parts = [replace(part, choice=shared.get(part, part.choice)) for part in parts]
    made = workers.map(partial(_recipe, high_effort=high_effort), parts, partial(_bytes, high_effort=high_effort))
    for part, recipe in zip(parts, tracked(made, "Choosing columns", len(parts), progress), strict=True):
        for layer in part.layers:
            choice, unreached = choices[layer.key], statistics is not None and layer.key not in statistics
            recipes[layer.key] = replace(recipe, choice=choice.weight_only() if unreached else choice)
    return recipes


def _parts(groups: Sequence[Group], choices: Mapping[str, Choice], statistics: Statistics) -> list[_Part]:
    alike = defaultdict(list)
    for index, group in enumerate(groups):
        for layer in group:
            choice = choices[layer.key]
            alike[index, choice.op.grid, choice.outliers, choice.group_size, choice.rotate].append(layer)
    parts = []
    for layers in map(tuple, alike.values()):
        leader = max(layers, key=lambda layer: layer.key in statistics)
        parts.append(_Part(layers, choices[leader.key], group_stats(layers, statistics)))
    return parts


def _share_outliers(
    parts: Sequence[_Part], sensitivities: Sensitivities, progress: Progress, workers: Workers
) -> dict[_Part, Choice]:
    """Pool the bits that `auto` allows each part, and spend them where they cut the output's error most."""
    # A head's many spare bits would swell the pool.
    body = [part for part in parts if not (part.layers[0].is_head or part.layers[0].expert)]
    pooled = [part for part in body if part.stats and part.choice.outliers == "auto"]

    def menu_of(part: _Part) -> list[Option]:
        assert part.stats
        return Estimator(part.layers, part.stats, high_effort=True).options(
            part.choice, possible_counts(part.layers[0].k)
        )

    made = workers.map(menu_of, pooled, partial(_bytes, high_effort=True))
    menus = list(tracked(made, "Sharing out the outliers", len(pooled), progress))
    # At 8 bits, measuring the sensitivities gains too little for its time.
    if len(pooled) > 1 and any(is_coarse(part.choice.op) for part in pooled):
        worth = sensitivities()
        weights = [worth.get(part.layers[0].key, 1) ** _TRUST for part in pooled]
        menus = [
            [replace(each, error=each.error * weight) for each in menu]
            for menu, weight in zip(menus, weights, strict=True)
        ]
    allowed, limit = (sum(bits(part.layers, part.choice) for part in pooled) for bits in (pooled_bits, pool_limit))
    allowed, shared = max(min(allowed, limit), sum(menu[0].cost for menu in menus)), {}
    for options in upgrades(menus):
        if sum(option.cost for option in options) <= allowed:
            shared = {part: option.choice for part, option in zip(pooled, options, strict=True)}
    return shared


def _count_for_experts(parts: Sequence[_Part], *, high_effort: bool) -> dict[_Part, Choice]:
    """Give the layers that are stacked together one number of outliers, since the stack is as wide as the widest."""
    experts = {part.layers: part for part in parts if part.layers[0].expert and part.choice.outliers == "auto"}
    seen, chosen = {group: part.stats for group, part in experts.items()}, {}
    for unit in units(experts):
        counts = {
            side: median_low(len(_recipe(experts[group], high_effort).columns) for group in groups)
            for side, groups in spokesmen(unit, seen).items()
        }
        for part in map(experts.__getitem__, unit):
            assert part.layers[0].expert
            chosen[part] = replace(part.choice, outliers=counts[part.layers[0].expert.side])
    return chosen


def _bytes(part: _Part, high_effort: bool) -> int:
    """Return what choosing takes. All but the usual case hold a whole weight in fp32, twice."""
    return working_bytes(part.layers) * (3 if high_effort or part.stats is None else 1)


def _recipe(part: _Part, high_effort: bool) -> Recipe:
    choice, stats = part.choice, part.stats
    seen = stats if stats and (stats.directions or is_coarse(choice.op)) else None
    if stats and choice.rotate:
        balance = Balance(part.layers, stats)
        columns = balance.columns(choice)
        return Recipe(choice, columns, balance.gain(columns), mean=stats.mean, stats=seen)
    gain: np.ndarray | float = 1.0
    if stats and high_effort:
        estimator = Estimator(part.layers, stats, high_effort=True)
        columns = _columns(part, estimator.ranking(choice)[0])
        gain = estimator.best_gain(choice, np.array(columns, np.intp))
    elif stats and is_coarse(choice.op):
        balance = Balance(part.layers, stats)
        columns = _columns(part, balance.ranking())
        gain = balance.gain(columns)
    else:
        columns = _columns(part, rank_by_input(stats) if stats else None)
    threshold = _threshold(np.delete(stats.peak * gain, columns)) if stats else 0.0
    return Recipe(choice, columns, gain, threshold, stats=seen)


def _columns(part: _Part, ranked: np.ndarray | None) -> Columns:
    """`ranked` has the columns with the most harmful first, if there are statistics."""
    asked = part.choice.outliers
    if isinstance(asked, tuple):
        return asked
    if part.stats is None or ranked is None:
        return first_columns(rank_by_weight(part.layers), asked) if asked != "auto" and asked else ()
    count = count_that_pays(part.layers, part.choice, part.stats, ranked) if asked == "auto" else asked
    return first_columns(ranked, count)


def _threshold(peaks: np.ndarray) -> float:
    """Calibration itself would fill at most half of the spare slots. With the very largest peak, one freak token would
    hide every outlier that is smaller."""
    return float(np.sort(peaks)[::-1][min(SPARE_SLOTS // 2, len(peaks) // 2)])
