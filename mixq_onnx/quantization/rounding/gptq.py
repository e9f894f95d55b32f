"""This module rounds one column at a time, each making up for those before it (GPTQ, Frantar et al., 2023).

A channel's output error is e H e', for its weight errors e and the input's second moments H. With H = L D L' for a unit
lower-triangular L, that is the sum of D[k] * (e[k] + e[k+1:] @ L[k+1:, k]) ** 2. So columns are rounded from the last
to the first, each aiming at its weight plus that sum, and no inverse of H is needed. The outlier columns are in front:
they come last, and take up what error they can.
"""

from dataclasses import replace
from itertools import product

import numpy as np

from mixq_onnx.ops.rotation import rotate, signs
from mixq_onnx.ops.weights import Grid
from mixq_onnx.quantization.planning.recipes import Recipe
from mixq_onnx.quantization.rounding.clipping import clipped_grid

_BLOCK = 64
_FACTOR_BLOCK = 256
_LARGEST_KEPT = float(np.finfo(np.float16).max)
# Correlations from few tokens are mostly chance, so they are damped by K / tokens as well.
_DAMPING, _DAMPING_PER_WIDTH = 0.01, 0.25
_ENERGY_FLOOR = 0.01  # of the median, lest a column that calibration hardly saw take huge corrections


class Compensation:
    """This is a `Rounder` for all the layers of one recipe."""

    def __init__(self, moments: np.ndarray, tokens: int, recipe: Recipe, *, damped: bool = False) -> None:
        """`moments` is [K,K], summed over `tokens` rows. It is overwritten, since it may be the largest thing held.

        `damped` says that its chance correlations have been damped already.
        """
        k = len(moments)
        self._choice, self._outliers = recipe.choice, np.array(recipe.columns, np.intp)
        gain = np.broadcast_to(recipe.gain, k).astype(np.float32)
        gain[self._outliers] = 1
        energy = moments.diagonal()
        size = np.sqrt(energy + _energy_floor(energy, tokens)).astype(np.float32)
        rest = np.setdiff1d(np.argsort(size * gain, kind="stable"), self._outliers, assume_unique=True)
        self._order = order = np.concatenate([self._outliers, rest])
        size, gain = size[order], gain[order]

        factor = moments
        for matrix in (factor, factor.T):
            for start in range(0, k, _FACTOR_BLOCK):
                matrix[start : start + _FACTOR_BLOCK] = matrix[start : start + _FACTOR_BLOCK, order]
        factor /= size
        factor /= size[:, None]
        np.fill_diagonal(factor, 1 + _DAMPING + (0 if damped else _DAMPING_PER_WIDTH * k / max(tokens, 1)))
        _cholesky_in_place(factor)
        factor *= (size * gain)[:, None]
        pivots = factor.diagonal().copy()
        factor /= pivots
        self._factor = factor
        self._importance = np.zeros(k, np.float32)
        self._importance[rest] = pivots[len(self._outliers) :] ** 2

    def __call__(self, units: np.ndarray, kept: np.ndarray) -> tuple[Grid, np.ndarray, np.ndarray]:
        grid, count = self._grid(units), len(self._outliers)
        errors = units.T[self._order]  # [K,N]. A column's weights turn into its errors once it is rounded.
        errors[:count] = kept.T
        levels, kept = np.zeros(errors.shape, np.float32), np.empty_like(kept)
        for end in range(len(errors), 0, -_BLOCK):
            start = max(0, end - _BLOCK)
            aims = errors[start:end] + self._factor[end:, start:end].T @ errors[end:]
            within = self._factor[start:end, start:end].T.copy()
            for row in reversed(range(start, end)):
                aim = aims[row - start] + within[row - start, row + 1 - start :] @ errors[row + 1 : end]
                if row < count:
                    value = kept[:, row] = aim.clip(-_LARGEST_KEPT, _LARGEST_KEPT)
                else:
                    column = self._order[row]
                    value = levels[column] = grid.nearest(aim[:, None], slice(column, column + 1))[:, 0]
                errors[row] -= value
        levels[self._outliers] = grid.nearest(units[:, self._outliers], self._outliers).T  # any valid level will do
        return grid, levels.T, kept

    def _grid(self, units: np.ndarray) -> Grid:
        if options := self._choice.grid_options(units.shape[1]):
            return clipped_grid(units, self._importance, **options)
        return self._choice.op.grid.fit(units)


class RotatedCompensation:
    """This rounds for a rotated recipe, whose outlier columns are not among those that are rounded.

    They take up whatever part of the error follows from them. So the rounding sees only the moments that are left.
    """

    def __init__(self, moments: np.ndarray, tokens: int, recipe: Recipe) -> None:
        k, outliers = len(moments), np.array(recipe.columns, np.intp)
        gain = (recipe.gain * signs(k)).astype(np.float32)
        gain[outliers] = 0
        energy = moments.diagonal()
        damping = 1 + _DAMPING + _DAMPING_PER_WIDTH * k / max(tokens, 1)
        np.fill_diagonal(moments, damping * (energy + _energy_floor(energy, tokens)))
        crossed = rotate(moments[outliers] * gain)  # [O,K]
        self._taken_up = np.linalg.solve(moments[np.ix_(outliers, outliers)].astype(np.float64), crossed).astype("f")
        blocks = [slice(start, start + _FACTOR_BLOCK) for start in range(0, k, _FACTOR_BLOCK)]
        for matrix, rows in product((moments, moments.T), blocks):
            matrix[rows] = rotate(matrix[rows] * gain)
        for rows in blocks:
            moments[rows] -= crossed[:, rows].T @ self._taken_up
        self._rest = Compensation(moments, tokens, replace(recipe, columns=(), gain=1.0), damped=True)

    def __call__(self, units: np.ndarray, kept: np.ndarray) -> tuple[Grid, np.ndarray, np.ndarray]:
        grid, levels, _ = self._rest(units, kept[:, :0])
        return grid, levels, (kept + (units - levels) @ self._taken_up.T).clip(-_LARGEST_KEPT, _LARGEST_KEPT)


def _energy_floor(energy: np.ndarray, tokens: int) -> float:
    return max(_ENERGY_FLOOR * np.median(energy), 1e-12 * tokens, 1e-12)


def _cholesky_in_place(matrix: np.ndarray) -> None:
    """Leave the factor in the lower triangle. NumPy's routine would hold the whole matrix three times, in float64."""
    for start in range(0, len(matrix), _FACTOR_BLOCK):
        end = start + _FACTOR_BLOCK
        matrix[start:, start:end] -= matrix[start:, :start] @ matrix[start:end, :start].T
        corner = matrix[start:end, start:end] = np.linalg.cholesky(matrix[start:end, start:end])
        matrix[end:, start:end] = matrix[end:, start:end] @ np.linalg.inv(corner).T
