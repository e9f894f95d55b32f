"""This module chooses a rotated layer's outlier columns and gains, from running statistics and the weights alone.

Rotation evens out a block, so the error of rounding follows the energy of all the columns and no longer the largest.
For inputs of size x and weights of size w in each column, it is about sum((x * gain)^2) * sum((w / gain)^2). The gain
sqrt(w / x) makes that least. The outliers are the columns that then have the largest shares of the two sums.

Other input may wake a column that the samples left quiet. So each column counts with some of the usual energy, and with
some of its peak.

A few tokens, such as the first, have huge values in a few columns of some layers. They are too rare to show in those
sums, but all later tokens attend to them. So where a few columns have much of the squared peaks, those count too.
"""

import numpy as np

from mixq_onnx.ops.linear import row_peaks
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.quantization.calibration.statistics import ColumnStats
from mixq_onnx.quantization.planning.choice import Choice, Columns
from mixq_onnx.quantization.planning.columns import (
    cheapest_count,
    first_columns,
    most_columns,
    rank_columns,
    shares,
)
from mixq_onnx.quantization.planning.groups import Group, finite_parts

_TINY = np.finfo(np.float32).tiny
_GAIN_REACH = 8.0  # either side of the median, so that a product with it stays well inside fp16's range
_PEAKS_SHARE = 0.3
_ENOUGH_WEIGHTS = 1 << 23
_SPIKES, _SPIKES_SHARE, _NARROWEST_SPIKED = 16, 0.5, 256


class Balance:
    def __init__(self, group: Group, stats: ColumnStats) -> None:
        self._group = group
        peaks = stats.peak.astype(np.float64) ** 2
        inputs = np.sqrt(shares(stats.wary_share()) + _PEAKS_SHARE * shares(peaks))
        weights = np.sqrt(np.mean([_column_energy(layer) for layer in group], 0))
        inputs, weights = (np.maximum(size / max(size.max(), _TINY), 1e-6) for size in (inputs, weights))
        log = np.log(weights / inputs) / 2
        self._gain = np.exp(np.clip(log - np.median(log), -np.log(_GAIN_REACH), np.log(_GAIN_REACH)))
        self._energies = (inputs * self._gain) ** 2, (weights / self._gain) ** 2
        is_spiked = len(peaks) >= _NARROWEST_SPIKED and np.sort(peaks)[-_SPIKES:].sum() > _SPIKES_SHARE * peaks.sum()
        self._spikes = [peaks] if is_spiked else []

    def ranking(self) -> np.ndarray:
        """Return the columns, the most harmful first."""
        return rank_columns(*self._energies)

    def columns(self, choice: Choice) -> Columns:
        if isinstance(choice.outliers, tuple):
            return choice.outliers
        ranked = rank_columns(*self._energies, *self._spikes)
        if choice.outliers != "auto":
            return first_columns(ranked, choice.outliers)
        has_room = most_columns(self._group, choice) >= _SPIKES
        return first_columns(ranked, max(self._count(choice, ranked), _SPIKES if self._spikes and has_room else 0))

    def gain(self, outliers: Columns) -> np.ndarray:
        return np.minimum(self._gain / np.delete(self._gain, outliers).max(), 1).astype(np.float32)

    def _count(self, choice: Choice, ranked: np.ndarray) -> int:
        inputs, weights = (np.cumsum(energy[ranked[::-1]], dtype=np.float64)[::-1] for energy in self._energies)
        return cheapest_count(self._group, choice, inputs * weights)


def _column_energy(layer: Layer) -> np.ndarray:
    """Return each column's share of a weight's energy.

    Each channel counts the same, since what reads a channel with small weights tends to scale it up again. Some of
    a large layer's channels stand for all.
    """
    energy = np.zeros(layer.k)
    for part in finite_parts(layer, every=max(layer.n * layer.k // _ENOUGH_WEIGHTS, 1)):
        squares = part / np.maximum(row_peaks(part), _TINY)[:, None]
        np.square(squares, out=squares)
        energy += 1 / np.maximum(squares.sum(1), 1) @ squares
    return shares(energy)
