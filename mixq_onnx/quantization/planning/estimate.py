"""This module estimates what a choice of columns and gain does to a group's output, from a few tokens and channels."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np

from mixq_onnx.ops.rotation import block_means, rotate, signs
from mixq_onnx.quantization.calibration.statistics import ColumnStats
from mixq_onnx.quantization.planning.allocation import Option
from mixq_onnx.quantization.planning.choice import Choice
from mixq_onnx.quantization.planning.columns import first_columns, group_bits, rank_by_input, rank_columns
from mixq_onnx.quantization.planning.groups import Group, finite_weight
from mixq_onnx.quantization.planning.rotated_columns import Balance
from mixq_onnx.quantization.planning.schemes import is_peak_bound

_CHANNELS = 256
_TINY = np.finfo(np.float32).tiny
_LEFT_BY_COMPENSATION = 0.5  # of the weights' error, typically
# The gain is input size ** -a * weight size ** b.
_EXPONENTS = [(0.25, 0.0), (0.5, 0.0), (0.25, 0.25), (0.5, 0.5), (0.75, 0.25), (0.25, 0.75)]
_GAIN_REACH = 8.0  # either side of the median, so that a product with it stays well inside fp16's range
_TRIAL_COLUMNS = 16


class Estimator:
    """Errors are squared, for a token of length 1 and a layer whose weights have a mean square of 1."""

    def __init__(self, group: Group, stats: ColumnStats, *, high_effort: bool) -> None:
        self._group, self._stats, self._high_effort = group, stats, high_effort
        self._rows = np.concatenate([read()[:: len(stats.sampled)] for read in stats.sampled])
        self._energy = stats.share / max(stats.rows, 1)
        weights, squares, fourths = [], [], []
        for layer in group:
            weight = finite_weight(layer)
            weight = weight / max(weight.max(), -weight.min(), _TINY)
            weight /= max(np.sqrt(np.einsum("nk,nk->k", weight, weight).sum() / weight.size), _TINY)
            weights.append(weight[:: -(-layer.n * len(group) // _CHANNELS)].copy())
            squares.append(np.square(weight, out=weight).mean(0))
            fourths.append(np.square(weight, out=weight).mean(0))
        self._weight = np.concatenate(weights)
        self._square, self._fourth = np.mean(squares, 0), np.mean(fourths, 0)

    @cached_property
    def _balance(self) -> Balance:
        return Balance(self._group, self._stats)

    def error(self, choice: Choice, columns: np.ndarray, gain: np.ndarray | float) -> float:
        """The two roundings' errors are independent, between columns too, so their squares add up."""
        op, k = choice.op, len(self._energy)
        gain = np.broadcast_to(gain, k).astype(np.float32)
        units = self._weight / gain
        units[:, columns] = gain[columns] = 0
        energy, z = self._energy * gain**2, self._rows * gain
        if op.rotated:
            units, z, energy = rotate(units * signs(k)), rotate(z * signs(k)), block_means(energy)
        scale = np.maximum(np.abs(units).max(1, keepdims=True) / op.grid.limit, _TINY)
        scaled = units / scale
        missed = (op.grid.fit(scaled, **choice.grid_options(k)).nearest(scaled) - scaled) * scale
        error = _mean_square(missed) @ energy * (_LEFT_BY_COMPENSATION if self._high_effort else 1)
        if op.rows and len(self._rows):
            codes, steps = op.rows.quantize(z)
            error += _mean_square(codes * steps - z) @ _mean_square(units)
        return float(error)

    def options(self, choice: Choice, counts: Iterable[int]) -> list[Option]:
        """Return the choice with each number of outliers, and its cost in stored bits."""
        order, gain = self.ranking(choice)
        return [
            Option(
                replace(choice, outliers=first_columns(order, count)),
                group_bits(self._group, choice, count),
                self.error(choice, order[:count], gain),
            )
            for count in counts
        ]

    def ranking(self, choice: Choice) -> tuple[np.ndarray, np.ndarray | float]:
        """Return the columns, most harmful first, and the gain with which that was judged."""
        if choice.rotate:
            return self._balance.ranking(), self._balance.gain(())
        by_input = rank_by_input(self._stats)
        if not self._high_effort:
            return by_input, 1.0
        by_effect = rank_columns(self._energy * self._square, self._stats.share_squared * self._fourth)
        count = min(_TRIAL_COLUMNS, len(by_input) - 1)
        gain = self.best_gain(choice, by_effect[:count])
        more = min(2 * count, len(by_input) - 1)
        return min(by_effect, by_input, key=lambda order: self.error(choice, order[:more], gain)), gain

    def best_gain(self, choice: Choice, columns: np.ndarray) -> np.ndarray | float:
        """Return the smoothing gain that best shares the rounding between activations and weights."""
        inputs = self._stats.share_squared**0.25 if is_peak_bound(choice.op) else self._energy**0.5
        inputs, weights = (np.log(np.maximum(size, 1e-10)) for size in (inputs, self._fourth**0.25))
        gains: list[np.ndarray | float] = [1.0]
        for a, b in _EXPONENTS:
            log = b * weights - a * inputs
            gain = np.exp(np.clip(log - np.median(log), -np.log(_GAIN_REACH), np.log(_GAIN_REACH)))
            gains.append((gain / gain.max()).astype(np.float32))
        return min(gains, key=lambda gain: self.error(choice, columns, gain))


def _mean_square(rows: np.ndarray) -> np.ndarray:
    return np.einsum("mk,mk->k", rows, rows) / len(rows)
