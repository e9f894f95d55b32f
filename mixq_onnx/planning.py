"""Deciding each layer's scheme and outlier columns from its statistics."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mixq_onnx.calibration.statistics import ColumnStats, Statistics
from mixq_onnx.graph.layer import Layer

Outliers = int | Literal["auto"]

DEFAULT_SCHEME = "w8a8"
UNREACHED_SCHEME = "w8a16"

_STEP, _MOST = 16, 128  # what the kernels' tiles take best
_MAX_BITS = 10.0
# Wide layers make up the large models, whose size matters most: there a bit spent on columns has to halve the noise.
_WIDE = 1024
_WIDE_MAX_EXTRA_BITS = 0.5
_WIDE_GAIN_PER_BIT, _NARROW_GAIN_PER_BIT = 2.0, 1.05


@dataclass(frozen=True)
class LayerPlan:
    scheme: str
    outliers: tuple[int, ...]
    """Input columns that stay float, ascending."""


Plan = dict[str, LayerPlan]
"""By layer key."""


def make_plan(layers: Sequence[Layer], statistics: Statistics, outliers: Outliers) -> Plan:
    """Layers that share a weight get the same columns, so that it is still stored once."""
    plan = {}
    for group in sharing_weights(layers):
        seen = [statistics[layer.key] for layer in group if layer.key in statistics]
        columns = choose_columns(group[0], ColumnStats.merged(seen), outliers) if seen else ()
        for layer in group:
            plan[layer.key] = LayerPlan(DEFAULT_SCHEME if layer.key in statistics else UNREACHED_SCHEME, columns)
    return {layer.key: plan[layer.key] for layer in layers}


def sharing_weights(layers: Sequence[Layer]) -> list[list[Layer]]:
    """Groups of layers that multiply by the same matrix. Only weights that come from a common tensor are read."""
    related = defaultdict(list)
    for layer in layers:
        stored = max(layer.weight.tensors, key=lambda tensor: np.prod(tensor.dims), default=layer.weight)
        related[stored.name, layer.n, layer.k].append(layer)
    groups = defaultdict(list)
    for origin, candidates in related.items():
        for layer in candidates:
            matrix = np.ascontiguousarray(layer.read_weight()).data if len(candidates) > 1 else b""
            groups[origin, hashlib.sha256(matrix).digest()].append(layer)
    return list(groups.values())


def rank_columns(stats: ColumnStats) -> np.ndarray:
    """Most harmful first. A large share multiplies the weights' rounding error, and a large squared share, which is
    dominated by each row's largest column, coarsens the row's own scale."""
    harm = sum(sums / max(sums.sum(), np.finfo(np.float32).tiny) for sums in (stats.share, stats.share_squared))
    return np.argsort(-harm, kind="stable")


def choose_columns(layer: Layer, stats: ColumnStats, outliers: Outliers) -> tuple[int, ...]:
    ranked = rank_columns(stats)
    count = _count_that_pays(layer, stats, ranked) if outliers == "auto" else min(outliers, layer.k - 1)
    return tuple(sorted(ranked[:count].tolist()))


def _count_that_pays(layer: Layer, stats: ColumnStats, ranked: np.ndarray) -> int:
    counts = np.arange(0, min(_MOST, layer.k - 1) + 1, _STEP)
    extra_bits = 16 * counts / layer.k
    allowed = _stored_bits(layer, counts) <= _MAX_BITS
    if layer.k >= _WIDE:
        allowed &= extra_bits <= _WIDE_MAX_EXTRA_BITS
    # The root of the summed squared shares follows the square of a row's largest remaining value, and so its noise.
    noise = np.sqrt(np.cumsum(stats.share_squared[ranked[::-1]], dtype=np.float64)[::-1][counts])
    cost = noise * (_WIDE_GAIN_PER_BIT if layer.k >= _WIDE else _NARROW_GAIN_PER_BIT) ** extra_bits
    return int(counts[np.argmin(np.where(allowed, cost, np.inf))])


def _stored_bits(layer: Layer, counts: np.ndarray) -> np.ndarray:
    """Per weight: itself, and its part of the float columns, their indices, the scales and the bias."""
    return 8 + (8 * layer.dtype.itemsize * counts + 32 * counts / layer.n + 64) / layer.k
