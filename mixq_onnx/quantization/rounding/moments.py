"""This module sums the second moments of a layer's input, on the host or on a GPU."""

import numpy as np

from mixq_onnx.quantization.calibration.statistics import unit_rows
from mixq_onnx.support.arrays import Array, beside, by_blocks, library_of, zeros

_BLOCK = 512


class Moments:
    """This sums x' x over rows of length 1, so that a few huge tokens don't drown out the rest."""

    def __init__(self, k: int, device: str | None = None) -> None:
        self.tokens, self._sums = 0, zeros((k, k), device)

    def add(self, rows: np.ndarray) -> None:
        self._add_unit_rows(unit_rows(beside(self._sums, rows)))

    def _add_unit_rows(self, rows: Array) -> None:
        self.tokens += len(rows)

        def add(block: slice) -> None:
            self._sums[block, : block.stop] += rows[:, block].T @ rows[:, : block.stop]

        by_blocks(rows, add, 0, len(self._sums), _BLOCK)

    def take(self) -> list[Array]:
        """Hand over each sum as a whole matrix. Only the lower blocks of this one were added up."""
        sums = self._sums
        del self._sums
        for start in range(_BLOCK, len(sums), _BLOCK):
            sums[:start, start : start + _BLOCK] = sums[start : start + _BLOCK, :start].T
        return [sums]


class DriftMoments(Moments):
    """This takes a paired run's rows of x beside y. It sums y' y, and also y' (x - y)."""

    def __init__(self, k: int, device: str | None = None) -> None:
        super().__init__(k, device)
        self._drift = zeros((k, k), device)

    def add(self, rows: np.ndarray) -> None:
        exact, drifted = library_of(self._drift).hsplit(unit_rows(beside(self._drift, rows)), 2)
        self._add_unit_rows(drifted)
        exact -= drifted

        def add(block: slice) -> None:
            self._drift[block] += drifted[:, block].T @ exact

        by_blocks(exact, add, 0, len(self._drift), _BLOCK)

    def take(self) -> list[Array]:
        drift = self._drift
        del self._drift
        return [*super().take(), drift]
