"""This module is high effort's second pass over the samples. It packs each group once its input's moments are known."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from mixq_onnx.data import Feeds
from mixq_onnx.graph.model import Model
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.passes.linear.replace import PackedLayer
from mixq_onnx.quantization.calibration.runner import StagedRun
from mixq_onnx.quantization.calibration.statistics import Statistics, unit_rows
from mixq_onnx.quantization.planning.groups import Group, readers
from mixq_onnx.quantization.planning.recipes import Recipes
from mixq_onnx.quantization.rounding.gptq import Compensation, RotatedCompensation
from mixq_onnx.quantization.rounding.packing import pack_layer
from mixq_onnx.support.scratch import Scratch

_STAGE_BYTES = 64 << 20  # a quarter of plain calibration's, which leaves room for the moments
_BLOCK = 512


class Moments:
    """This sums x' x over rows of length 1, so that a few huge tokens don't drown out the rest."""

    def __init__(self, k: int) -> None:
        self.tokens, self._sums = 0, np.zeros((k, k), np.float32)

    def add(self, rows: np.ndarray) -> None:
        rows = unit_rows(rows)
        self.tokens += len(rows)
        for start in range(0, len(self._sums), _BLOCK):
            end = start + _BLOCK
            self._sums[start:end, :end] += rows[:, start:end].T @ rows[:, :end]

    def take(self) -> np.ndarray:
        """Hand over the whole matrix, of which only the lower blocks were summed."""
        sums = self._sums
        del self._sums
        for start in range(_BLOCK, len(sums), _BLOCK):
            sums[:start, start : start + _BLOCK] = sums[start : start + _BLOCK, :start].T
        return sums


def pack_compensated(
    source: Model,
    feeds: Feeds,
    groups: Sequence[Group],
    statistics: Statistics,
    recipes: Recipes,
    targets: Mapping[str, Layer],
    folder: Path | None,
) -> Iterator[PackedLayer]:
    """`targets` are the groups' layers as the converted model has them."""
    watched = {layer: group for group in groups for layer in readers(group, statistics)}
    tokens = dict.fromkeys(groups, 0)
    # A weight that is shared is read at several places. The sum so far waits on disk for the last.
    parked: dict[Group, Callable[[], np.ndarray]] = {}
    run = StagedRun(source, feeds, list(watched), folder=folder, stage_bytes=_STAGE_BYTES)
    for layers, moments in run.collect(Moments):
        group = watched[layers[0]]
        for layer in layers:
            del watched[layer]
        tokens[group] += moments.tokens
        sums = moments.take()
        if group in parked:
            sums += parked.pop(group)()
        if group in watched.values():
            parked[group] = Scratch(folder).keep(sums)
        else:
            yield from _pack_group(group, sums, tokens.pop(group), recipes, targets)
        del sums
    for unreached in tokens:
        yield from (pack_layer(targets[layer.key], recipes[layer.key]) for layer in unreached)


def _pack_group(
    group: Group, sums: np.ndarray, tokens: int, recipes: Recipes, targets: Mapping[str, Layer]
) -> Iterator[PackedLayer]:
    alike = defaultdict(list)
    for layer in group:
        recipe = recipes[layer.key]
        grid = recipe.choice.op.grid, recipe.choice.group_size, recipe.choice.rotate
        alike[grid, recipe.columns, np.asarray(recipe.gain).tobytes()].append(layer.key)
    for done, keys in enumerate(alike.values(), 1):
        kind = RotatedCompensation if recipes[keys[0]].choice.rotate else Compensation
        rounder = kind(sums if done == len(alike) else sums.copy(), tokens, recipes[keys[0]])
        yield from (pack_layer(targets[key], recipes[key], rounder) for key in keys)
