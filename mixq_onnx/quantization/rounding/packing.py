"""This module turns a planned layer into the tensors that its node stores."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from mixq_onnx.ops.dynamic import with_spare_slots
from mixq_onnx.ops.linear import Rounder
from mixq_onnx.ops.weights import Grid
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.passes.linear.replace import PackedLayer
from mixq_onnx.quantization.planning.groups import finite_weight
from mixq_onnx.quantization.planning.recipes import Recipe


def pack_layer(layer: Layer, recipe: Recipe, rounder: Rounder | None = None) -> PackedLayer:
    choice, op = recipe.choice, recipe.choice.op
    rounder = rounder or partial(_to_nearest, op.grid, choice.grid_options(layer.k))
    columns = np.array(recipe.columns, np.int32)
    packed = op.pack(
        finite_weight(layer),
        layer.read_bias(),
        columns,
        layer.dtype,
        gain=recipe.gain,
        mean=recipe.mean,
        rounder=rounder,
    )
    if choice.dynamic_outliers:
        packed = with_spare_slots(packed, recipe.threshold)
    return PackedLayer(layer, choice.scheme, len(columns), packed, op)


def _to_nearest(
    kind: type[Grid], options: Mapping[str, int], units: np.ndarray, kept: np.ndarray
) -> tuple[Grid, np.ndarray, np.ndarray]:
    grid = kind.fit(units, **options)
    return grid, grid.nearest(units), kept
