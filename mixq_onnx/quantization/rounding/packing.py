"""This module turns a planned layer into the tensors that its node stores."""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from threading import Lock

import numpy as np

from mixq_onnx.ops import Packed
from mixq_onnx.ops.dynamic import with_spare_slots
from mixq_onnx.ops.linear import Rounder
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.passes.linear.replace import PackedLayer
from mixq_onnx.quantization.planning.columns import is_of_narrow_model
from mixq_onnx.quantization.planning.groups import finite_parts
from mixq_onnx.quantization.planning.recipes import Recipe
from mixq_onnx.quantization.planning.schemes import is_coarse
from mixq_onnx.quantization.rounding.gptq import RotatedCompensation
from mixq_onnx.quantization.rounding.low_rank import LowRankCompensation, low_rank_moments
from mixq_onnx.support.arrays import Array, on_device
from mixq_onnx.support.parallel import Workers

# Threads queue for the interpreter's lock at each of a rounder's many steps, which smaller parts would not pay for.
# Rows that number a power of two would share their places in the cache.
_LEAST_ROWS, _LEAST_PART = 520, 1_000_000
_PART_ON_A_GPU = 1 << 26  # There a step takes as long for all of a layer's rows as for a few.
_WIDE = 2048
_COPIES = 6  # of a part's weights, that rounding holds
_ONE_ON_THE_GPU = Lock()  # which bounds the memory there


def pack_layer(
    layer: Layer,
    recipe: Recipe,
    rounder: Rounder | None = None,
    workers: Workers | None = None,
    correction: Array = None,
    device: str | None = None,
) -> PackedLayer:
    """Pack a layer some rows at a time, in parallel if there are `workers`. Each row is rounded on its own.

    A `rounder` is high effort's, and a `correction` [K,K] is that of `drift_correction`. Both have their
    matrices on the `device`. The weights go there too, unless their levels are FP8, to which only NumPy rounds.
    """
    choice, op = recipe.choice, recipe.choice.op
    weights = finite_parts(layer, _PART_ON_A_GPU if device else max(_LEAST_PART, _LEAST_ROWS * layer.k))
    rounder, device = rounder or _normal_rounder(layer, recipe), None if op.grid.is_fp8() else device
    pack_rows = partial(
        op.pack, gain=recipe.gain, mean=recipe.mean, rounder=rounder, grid_options=choice.grid_options(layer.k)
    )
    columns, bias, arrays = np.array(recipe.columns, np.int32), layer.read_bias(), {}

    def numbered() -> Iterator[tuple[slice, np.ndarray]]:
        start = 0
        for weight in weights:
            yield slice(start, start := start + len(weight)), weight

    def pack(item: tuple[slice, np.ndarray]) -> tuple[slice, Packed]:
        rows, weight = item
        own = None if bias is None else bias[rows]
        with _ONE_ON_THE_GPU if device else nullcontext():
            weight = on_device(weight, device)
            weight = weight if correction is None else weight + weight @ correction.T
            return rows, pack_rows(weight, own, columns, layer.dtype)

    parts = workers.map(pack, numbered(), lambda item: _COPIES * item[1].nbytes) if workers else map(pack, numbered())
    for rows, done in parts:
        for name in op.per_channel:
            if name not in arrays:
                arrays[name] = np.empty((layer.n, *done.arrays[name].shape[1:]), done.arrays[name].dtype)
            arrays[name][rows] = done.arrays[name]
    packed = Packed({**done.arrays, **arrays}, done.options)
    if choice.dynamic_outliers:
        packed = with_spare_slots(packed, recipe.threshold)
    return PackedLayer(layer, op, len(columns), packed)


def is_wide(layer: Layer) -> bool:
    return min(layer.n, layer.k) >= _WIDE


def _normal_rounder(layer: Layer, recipe: Recipe) -> Rounder | None:
    """Return normal effort's rounder, or None for the nearest levels.

    Rotation correlates the columns of a block. A step for each column makes use of that, which takes a tenth off the
    error, and is quick only in a narrow layer.
    """
    if not (stats := recipe.stats):
        return None
    is_narrow = layer.k <= _WIDE and is_of_narrow_model((layer,))
    if is_coarse(recipe.choice.op) or not (recipe.choice.rotate and is_narrow):
        return LowRankCompensation(stats, recipe)
    directions, diagonal = low_rank_moments(stats)
    return RotatedCompensation(directions @ directions.T + np.diag(diagonal), stats.rows, recipe, damped=True)
