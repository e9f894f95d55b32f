"""This module keeps running statistics of a layer's input columns."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from operator import add

import numpy as np

from mixq_onnx.ops.linear import row_peaks
from mixq_onnx.quantization.calibration.directions import Sketch, spaced
from mixq_onnx.support.arrays import Array, copy_as, library_of
from mixq_onnx.support.scratch import Scratch

_SAMPLED_ROWS = 256
_WARINESS, _USUAL_UP_TO = 0.15, 0.98


@dataclass(frozen=True, eq=False)
class ColumnStats:
    """These are sums over rows, each [K]. A row's shares are its squares divided by their sum.

    Each row has its own scale at run time, so what spoils it is a column's size beside the rest of the same row.
    """

    rows: int
    """Those counted. A row of zeros, or with NaN or infinity, has no shares."""
    bad_rows: int
    """Those with NaN or infinity."""
    peak: np.ndarray
    """The largest magnitude."""
    share: np.ndarray
    share_squared: np.ndarray
    mean: np.ndarray
    """Of the rows themselves."""
    energy: float = 0.0
    """The mean of a row's sum of squares."""
    sampled: tuple[Callable[[], np.ndarray], ...] = ()
    """Readers of a few rows of length 1, if those were asked for. They are not saved."""
    directions: tuple[Callable[[], np.ndarray], ...] = ()
    """Readers of what directions.py has found, one for each stream of rows."""

    def __add__(self, other: "ColumnStats") -> "ColumnStats":
        part = other.rows / max(self.rows + other.rows, 1)
        return ColumnStats(
            self.rows + other.rows,
            self.bad_rows + other.bad_rows,
            np.maximum(self.peak, other.peak),
            self.share + other.share,
            self.share_squared + other.share_squared,
            self.mean * (1 - part) + other.mean * part,
            self.energy * (1 - part) + other.energy * part,
            self.sampled + other.sampled,
            self.directions + other.directions,
        )

    def wary_share(self) -> np.ndarray:
        """Return each column's share with a part of the usual one added, for input that is unlike the samples.

        Otherwise the weights of a column that calibration found quiet could be rounded as coarsely as need be.
        """
        usual = np.minimum(self.share, np.quantile(self.share, _USUAL_UP_TO)).mean()
        return self.share + max(_WARINESS * usual, 1e-12 * self.rows, 1e-12)

    @staticmethod
    def merged(parts: "list[ColumnStats]") -> "ColumnStats":
        return reduce(add, parts)


Statistics = dict[str, ColumnStats]
"""By layer key. A layer that no sample reached has no entry."""


class ColumnCollector:
    def __init__(self, k: int) -> None:
        self.reached = False
        self.stats = ColumnStats(0, 0, *np.zeros((4, k), np.float32))

    def add(self, rows: np.ndarray) -> None:
        self.reached |= len(rows) > 0
        usable, units, lengths = _scaled(rows)
        bad_rows = int(np.count_nonzero(~np.isfinite(rows[~usable]).all(axis=1)))
        rows = rows if usable.all() else rows[usable]
        peak = np.maximum(rows.max(axis=0, initial=0), -rows.min(axis=0, initial=0))
        mean = np.full(len(rows), 1 / max(len(rows), 1), np.float32) @ rows
        squares, energy = np.square(units), float(lengths @ lengths) / max(len(rows), 1)
        share, share_squared = squares.sum(axis=0), np.einsum("mk,mk->k", squares, squares)
        self.stats += ColumnStats(len(rows), bad_rows, peak, share, share_squared, mean, energy)
        self._add_unit_rows(units)

    def _add_unit_rows(self, rows: np.ndarray) -> None:
        """Take in the usable rows, scaled to length 1."""


class SketchingCollector(ColumnCollector):
    """This collector also finds the input's main directions, from so many rows of each sample."""

    def __init__(self, k: int, rows_a_sample: int) -> None:
        super().__init__(k)
        self.sketch, self._rows_a_sample = Sketch(k), rows_a_sample

    def _add_unit_rows(self, rows: np.ndarray) -> None:
        self.sketch.add(spaced(rows, self._rows_a_sample))

    def result(self, scratch: Scratch) -> ColumnStats:
        return replace(self.stats, directions=(scratch.keep(self.sketch.directions(self.stats.share)),))


class SamplingCollector(SketchingCollector):
    """This one also keeps a uniform sample of the rows: those that drew the lowest lots."""

    def __init__(self, k: int, rows_a_sample: int) -> None:
        super().__init__(k, rows_a_sample)
        self.rows = np.zeros((0, k), np.float32)
        self._lots, self._random = np.zeros(0), np.random.default_rng(0)

    def _add_unit_rows(self, rows: np.ndarray) -> None:
        super()._add_unit_rows(rows)
        rows = np.concatenate([self.rows, rows])
        lots = np.concatenate([self._lots, self._random.random(len(rows) - len(self._lots))])
        drawn = np.argsort(lots)[:_SAMPLED_ROWS]
        self.rows, self._lots = rows[drawn], lots[drawn]

    def result(self, scratch: Scratch) -> ColumnStats:
        return replace(super().result(scratch), sampled=(scratch.keep(self.rows),))


def unit_rows(rows: Array) -> Array:
    """Return each row scaled to length 1, without those that are zero or hold NaN or infinity."""
    return _scaled(rows)[1]


def _scaled(rows: Array) -> tuple[Array, Array, Array]:
    """Return which rows are usable, those rows scaled to length 1, and the lengths that they had, in fp64."""
    xp, largest = library_of(rows), row_peaks(rows)
    usable = xp.isfinite(largest) & (largest > 0)
    units = (rows if usable.all() else rows[usable]) / largest[usable, None]  # so that no square leaves fp32's range
    lengths = xp.sqrt(xp.einsum("mk,mk->m", units, units))
    units /= lengths[:, None]
    return usable, units, copy_as(lengths, "float64") * largest[usable]
