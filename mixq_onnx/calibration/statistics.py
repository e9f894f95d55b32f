"""Running statistics of a layer's input columns."""

from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np


@dataclass(frozen=True, eq=False)
class ColumnStats:
    """Sums over rows, each [K]. A row's shares are its squares divided by their sum.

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

    def __add__(self, other: "ColumnStats") -> "ColumnStats":
        return ColumnStats(
            self.rows + other.rows,
            self.bad_rows + other.bad_rows,
            np.maximum(self.peak, other.peak),
            self.share + other.share,
            self.share_squared + other.share_squared,
        )

    @staticmethod
    def merged(parts: "list[ColumnStats]") -> "ColumnStats":
        return reduce(add, parts)


Statistics = dict[str, ColumnStats]
"""By layer key. A layer that no sample reached has no entry."""


class ColumnCollector:
    def __init__(self, k: int) -> None:
        self.reached = False
        self.stats = ColumnStats(0, 0, np.zeros(k, np.float32), np.zeros(k, np.float32), np.zeros(k, np.float32))

    def add(self, rows: np.ndarray) -> None:
        self.reached |= len(rows) > 0
        size = np.abs(rows)
        largest = size.max(axis=1, keepdims=True)
        usable = (np.isfinite(largest) & (largest > 0))[:, 0]
        bad_rows = int(np.count_nonzero(~np.isfinite(largest)))
        if not usable.all():
            size, largest = size[usable], largest[usable]
        peak = size.max(axis=0, initial=0)
        size /= largest  # so that no square leaves fp32's range
        np.square(size, out=size)
        size /= size.sum(axis=1, keepdims=True)
        self.stats += ColumnStats(len(size), bad_rows, peak, size.sum(axis=0), np.einsum("mk,mk->k", size, size))
