"""This module chooses outlier columns at normal effort, from running statistics alone."""

import numpy as np

from mixq_onnx.quantization.calibration.statistics import ColumnStats
from mixq_onnx.quantization.planning.choice import Choice, Columns
from mixq_onnx.quantization.planning.groups import Group, finite_weight
from mixq_onnx.quantization.planning.schemes import bit_limits, is_coarse, is_peak_bound

_STEP, _MOST = 16, 128  # what the kernels' tiles take best
# Wide layers make up the large models, whose size matters most: there a bit spent on columns has to halve the noise.
_WIDE = 1024
_WIDE_MAX_EXTRA_BITS = 0.5
_POOLED_EXTRA_BITS = 0.5
_WIDE_GAIN_PER_BIT, _NARROW_GAIN_PER_BIT = 2.0, 1.05
# A narrow model's wide layers get up to one of the kernels' stages of columns for less. Columns that are no larger than
# the rest gain 1.13 for a bit, so those still aren't kept.
_NARROW_MODEL_GAIN_PER_BIT, _ONE_STAGE = 1.2, 64


def shares(values: np.ndarray) -> np.ndarray:
    """Return each value divided by their sum."""
    return values / max(values.sum(), np.finfo(values.dtype).tiny)


def rank_columns(*harms: np.ndarray) -> np.ndarray:
    """Rank the columns with the most harmful first, where each kind of harm counts the same in all."""
    return np.argsort(-sum(map(shares, harms)), kind="stable")


def rank_by_input(stats: ColumnStats) -> np.ndarray:
    """A large share multiplies the weights' rounding error, and a large squared share, which is dominated by each
    row's largest column, coarsens the row's own scale."""
    return rank_columns(stats.share, stats.share_squared)


def rank_by_weight(group: Group) -> np.ndarray:
    """Rank the columns, for want of data, by how much their weights coarsen their channels' scales."""
    harm = np.zeros(group[0].k)
    for layer in group:
        size = np.abs(finite_weight(layer))
        size /= np.maximum(size.max(1, keepdims=True), np.finfo(np.float32).tiny)
        harm += np.power(size, 4, out=size).sum(0)
    return rank_columns(harm)


def first_columns(ranked: np.ndarray, count: int) -> Columns:
    """Return the first columns of a ranking. At least one column is left to quantize."""
    return tuple(sorted(ranked[: min(count, len(ranked) - 1)].tolist()))


def possible_counts(k: int) -> list[int]:
    return list(range(0, min(_MOST, k - 1) + 1, _STEP))


def most_bits(group: Group, choice: Choice) -> float:
    """Return what `auto` may store for the group."""
    weights = sum(layer.n * layer.k for layer in group)
    most = bit_limits(choice.op).most * weights
    if group[0].k >= _WIDE:
        indices = 32 * _MOST * len(group)
        most = min(most, group_bits(group, choice, 0) + _WIDE_MAX_EXTRA_BITS * weights + indices)
    return max(most, group_bits(group, choice, 0))


def most_columns(group: Group, choice: Choice) -> int:
    """Return how many outlier columns `auto` may give the group."""
    most = most_bits(group, choice)
    return max(count for count in possible_counts(group[0].k) if group_bits(group, choice, count) <= most)


def pooled_bits(group: Group, choice: Choice) -> float:
    """Return what the group brings to high effort's pool. A rotated one needs fewer columns, and so brings less."""
    usual = (bit_limits(choice.op).usual_rotated + _POOLED_EXTRA_BITS) * sum(layer.n * layer.k for layer in group)
    most = most_bits(group, choice)
    return min(most, max(usual, group_bits(group, choice, 0))) if choice.rotate else most


def pool_limit(group: Group, choice: Choice) -> float:
    """Return the group's part of the pool's limit. Shared tensors, which `group_bits` counts, are free."""
    repeated_gains = sum(8 * layer.dtype.itemsize * layer.k for layer in group[1:])
    zero_biases = sum(32 * layer.n for layer in group if layer.bias is None and not choice.rotate)
    return bit_limits(choice.op).most_mean * sum(layer.n * layer.k for layer in group) + repeated_gains + zero_biases


def group_bits(group: Group, choice: Choice, outliers: int) -> int:
    return sum(choice.stored_bits(layer, outliers) for layer in group)


def count_that_pays(group: Group, choice: Choice, stats: ColumnStats, ranked: np.ndarray) -> int:
    # The root of the summed squared shares follows the square of a row's largest remaining value.
    sums, power = (stats.share_squared, 0.5) if is_peak_bound(choice.op) else (stats.share, 1)
    count = cheapest_count(group, choice, np.cumsum(sums[ranked[::-1]], dtype=np.float64)[::-1] ** power)
    return max(count, _count_for_feedback(group, choice))


def is_of_narrow_model(group: Group) -> bool:
    """Return whether a group reads or writes few columns. Experts are narrow in the largest models too."""
    return min(group[0].k, max(layer.n for layer in group)) < _WIDE and not group[0].expert


def _count_for_feedback(group: Group, choice: Choice) -> int:
    """Return the columns that a narrow model's 4-bit layer gets in any case, as they take up the others' error."""
    if not (is_coarse(choice.op) and is_of_narrow_model(group)):
        return 0
    most = bit_limits(choice.op).most_mean * sum(layer.n * layer.k for layer in group)
    counts = range(0, min(_MOST, group[0].k - 1) + 1, _STEP // 2)
    return max((count for count in counts if group_bits(group, choice, count) <= most), default=0)


def cheapest_count(group: Group, choice: Choice, noise: np.ndarray) -> int:
    """Weigh the `noise` that is left with each number of outliers against their bits."""
    k, weights = group[0].k, sum(layer.n * layer.k for layer in group)
    counts = np.arange(0, most_columns(group, choice) + 1, _STEP)
    cost = noise[counts] * (_WIDE_GAIN_PER_BIT if k >= _WIDE else _NARROW_GAIN_PER_BIT) ** (16 * counts / k)
    if choice.rotate:  # It takes more than its usual bits only for columns that are far out.
        bits = np.array([group_bits(group, choice, count) / weights for count in counts.tolist()])
        cost *= _WIDE_GAIN_PER_BIT ** np.maximum(bits - max(bit_limits(choice.op).usual_rotated, bits[0]), 0)
        if k >= _WIDE and is_of_narrow_model(group):
            cost *= (_NARROW_MODEL_GAIN_PER_BIT / _WIDE_GAIN_PER_BIT) ** (16 * np.minimum(counts, _ONE_STAGE) / k)
    return int(counts[np.argmin(cost)])
