"""This module is high effort's second pass over the samples. It packs each group once its input's moments are known."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.passes.linear.replace import PackedLayer
from mixq_onnx.quantization.calibrated_model import CalibratedModel
from mixq_onnx.quantization.calibration.paired_run import PairedRun
from mixq_onnx.quantization.calibration.runner import StagedRun
from mixq_onnx.quantization.calibration.statistics import Statistics
from mixq_onnx.quantization.planning.groups import Group, readers
from mixq_onnx.quantization.planning.recipes import Recipes
from mixq_onnx.quantization.planning.schemes import is_coarse
from mixq_onnx.quantization.rounding.drift import drift_correction
from mixq_onnx.quantization.rounding.gptq import Compensation, RotatedCompensation
from mixq_onnx.quantization.rounding.moments import DriftMoments, Moments
from mixq_onnx.quantization.rounding.packing import pack_layer
from mixq_onnx.support.arrays import Array, beside, copy_as, on_host
from mixq_onnx.support.scratch import Scratch

_STAGE_BYTES = 64 << 20  # a quarter of plain calibration's, which leaves room for the moments


def pack_compensated(
    calibrated: CalibratedModel,
    statistics: Statistics,
    recipes: Recipes,
    targets: Mapping[str, Layer],
    device: str | None,
) -> Iterator[PackedLayer]:
    """`targets` are the groups' layers as the converted model has them, and `device` is `matrix_device`'s."""
    groups, folder = calibrated.groups, calibrated.folder
    watched = {layer: group for group in groups for layer in readers(group, statistics)}
    tokens = dict.fromkeys(groups, 0)
    # A weight that is shared is read at several places. The sum so far waits on disk for the last.
    parked: dict[Group, list[Callable[[], np.ndarray]]] = {}
    # At 8 bits the earlier layers' error is too small, and too much that of their activations, to pay for a paired run.
    corrects = any(is_coarse(recipe.choice.op) for recipe in recipes.values())
    kind = PairedRun if corrects else StagedRun
    run = kind(calibrated.source, calibrated.feeds, list(watched), folder=folder, stage_bytes=_STAGE_BYTES)
    pack = partial(pack_layer, workers=calibrated.workers, device=device)
    for layers, moments in run.collect(partial(DriftMoments if corrects else Moments, device=device)):
        group = watched[layers[0]]
        for layer in layers:
            del watched[layer]
        tokens[group] += moments.tokens
        sums = moments.take()
        for number, read in enumerate(parked.pop(group, ())):
            sums[number] += beside(sums[number], read())
        if any(layer in watched for layer in group):
            parked[group] = list(map(Scratch(folder).keep, map(on_host, sums)))
        else:
            for layer, packed in _pack_group(group, sums, tokens.pop(group), recipes, targets, pack):
                if isinstance(run, PairedRun):
                    run.add_rounded(replace(packed, layer=layer))
                yield packed
        del sums
    for unreached in tokens:
        yield from (pack_layer(targets[layer.key], recipes[layer.key]) for layer in unreached)


def _pack_group(
    group: Group,
    sums: list[Array],
    tokens: int,
    recipes: Recipes,
    targets: Mapping[str, Layer],
    pack: Callable[..., PackedLayer],
) -> Iterator[tuple[Layer, PackedLayer]]:
    moments, *drift = sums  # Only a paired run gives a drift.
    # An 8-bit weight stays as it is, since an embedding that is tied to it may read it too.
    corrected = {layer for layer in group if drift and not layer.expert and is_coarse(recipes[layer.key].choice.op)}
    correction = drift_correction(moments, drift[0], tokens) if corrected else None
    alike = defaultdict(list)
    for layer in group:
        recipe = recipes[layer.key]
        grid = recipe.choice.op.grid, recipe.choice.group_size, recipe.choice.rotate
        alike[grid, recipe.columns, np.asarray(recipe.gain).tobytes()].append(layer)
    for done, layers in enumerate(alike.values(), 1):
        recipe = recipes[layers[0].key]
        kind = RotatedCompensation if recipe.choice.rotate else Compensation
        rounder = kind(moments if done == len(alike) else copy_as(moments, "float32"), tokens, recipe)
        for layer in layers:
            own = correction if layer in corrected else None
            yield layer, pack(targets[layer.key], recipes[layer.key], rounder, correction=own)
