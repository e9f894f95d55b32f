"""This module turns a planned layer into the tensors that its node stores."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from mixq_onnx.ops.dynamic import with_spare_slots
from mixq_onnx.ops.linear import Packed, Rounder
from mixq_onnx.ops.weights import Grid
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.passes.linear.replace import PackedLayer
from mixq_onnx.quantization.planning.groups import finite_parts
from mixq_onnx.quantization.planning.recipes import Recipe

_COMPENSATED_PART = 1 << 26  # weights. Such a rounder takes a step for each column, which few rows would not pay for.


def pack_layer(layer: Layer, recipe: Recipe, rounder: Rounder | None = None) -> PackedLayer:
    """Pack a layer some rows at a time. Each row is rounded on its own, so the parts do not show in the result."""
    choice, op = recipe.choice, recipe.choice.op
    parts = finite_parts(layer, _COMPENSATED_PART) if rounder else finite_parts(layer)
    rounder = rounder or partial(_to_nearest, op.grid, choice.grid_options(layer.k))
    columns, bias, arrays, start = np.array(recipe.columns, np.int32), layer.read_bias(), {}, 0
    for weight in parts:
        rows = slice(start, start := start + len(weight))
        own_bias = None if bias is None else bias[rows]
        part = op.pack(weight, own_bias, columns, layer.dtype, gain=recipe.gain, mean=recipe.mean, rounder=rounder)
        for name in op.per_channel:
            if name not in arrays:
                arrays[name] = np.empty((layer.n, *part.arrays[name].shape[1:]), part.arrays[name].dtype)
            arrays[name][rows] = part.arrays[name]
    packed = Packed({**part.arrays, **arrays}, part.options)
    if choice.dynamic_outliers:
        packed = with_spare_slots(packed, recipe.threshold)
    return PackedLayer(layer, op, len(columns), packed)


def _to_nearest(
    kind: type[Grid], options: Mapping[str, int], units: np.ndarray, kept: np.ndarray
) -> tuple[Grid, np.ndarray, np.ndarray]:
    grid = kind.fit(units, **options)
    return grid, grid.nearest(units), kept
