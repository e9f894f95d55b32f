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
from mixq_onnx.quantization.rounding.correlations import (
    CHANCE,
    LARGEST_KEPT,
    column_energy,
    column_sizes,
    damped_diagonal,
    factor_correlations,
)
from mixq_onnx.quantization.rounding.group_search import GroupSearch
from mixq_onnx.support.arrays import Array, beside, by_rows, copy_as, fill_diagonal, library_of, on_host

_BLOCK = 64
_FACTOR_BLOCK = 256


class Compensation:
    """This is a `Rounder` for all the layers of one recipe."""

    def __init__(self, moments: Array, tokens: int, recipe: Recipe, *, damped: bool = False) -> None:
        """`moments` is [K,K], summed over `tokens` rows. It is overwritten, since it may be the largest thing held.

        The large products are done on its device. `damped` says that its chance correlations have been damped already.
        """
        k = len(moments)
        self._choice, self._outliers = recipe.choice, np.array(recipe.columns, np.intp)
        gain = np.broadcast_to(recipe.gain, k).astype(np.float32)
        gain[self._outliers] = 1
        size = column_sizes(moments, tokens)
        rest = np.setdiff1d(np.argsort(size * gain, kind="stable"), self._outliers, assume_unique=True)
        group_size = recipe.choice.grid_options(k)["group_size"] if recipe.choice.op.grid.affine else 0
        if group_size:  # A group's columns then have to follow each other.
            groups = rest // group_size
            rest = rest[np.lexsort((groups, np.bincount(groups, np.square(size * gain)[rest])[groups]))]
        self._order = order = np.concatenate([self._outliers, rest])
        size, gain = size[order], gain[order]

        factor = moments
        for matrix in (factor, factor.T):
            for start in range(0, k, _FACTOR_BLOCK):
                matrix[start : start + _FACTOR_BLOCK] = matrix[start : start + _FACTOR_BLOCK, order]
        factor_correlations(factor, size, damped_diagonal(k, tokens, 0 if damped else CHANCE))
        factor *= beside(factor, (size * gain)[:, None])
        pivots = copy_as(factor.diagonal(), "float32")
        factor /= pivots
        self._factor = factor
        importance = pivots[len(self._outliers) :] ** 2
        of_rest = factor[len(self._outliers) :, len(self._outliers) :]
        self._search = GroupSearch(of_rest, importance, rest, group_size) if group_size else None

    def __call__(self, units: Array, kept: np.ndarray) -> tuple[Grid, Array, np.ndarray]:
        # [K,N]. A column's weights turn into its errors once it is rounded.
        errors, xp = beside(self._factor, units).T[self._order], library_of(units)
        errors[: len(self._outliers)] = beside(errors, kept).T
        levels, new_kept = (xp.zeros(x.shape, dtype=xp.float32, device=units.device) for x in (errors, kept))
        grid: Grid
        if self._search:
            first = len(self._outliers)
            grid, levels[self._order[first:]] = self._search(errors[first:], len(errors))
            self._round_by_column(errors, first, grid, levels, new_kept)
        else:
            grid = self._choice.op.grid.fit(units, **self._choice.grid_options(len(errors)))
            self._round_by_column(errors, len(errors), grid, levels, new_kept)
        levels[self._outliers] = grid.nearest(units[:, self._outliers], self._outliers).T  # any valid level will do
        return grid, levels.T, on_host(new_kept)

    def _round_by_column(self, errors: Array, count: int, grid: Grid, levels: Array, kept: Array) -> None:
        """Round the first `count` columns of the order, into `levels` and `kept`."""
        for end in range(count, 0, -_BLOCK):
            block = slice(max(0, end - _BLOCK), end)
            aims = beside(levels, errors[block] + self._factor[end:, block].T @ errors[end:])
            own, within = beside(levels, errors[block]), by_rows(beside(levels, self._factor[block, block]).T)
            for i, row in reversed([*enumerate(range(block.start, end))]):
                aim = aims[i] + within[i, i + 1 :] @ own[i + 1 :]
                if row < len(self._outliers):
                    value = kept[:, row] = aim.clip(-LARGEST_KEPT, LARGEST_KEPT)
                else:
                    column = int(self._order[row])
                    value = levels[column] = grid.nearest(aim[:, None], slice(column, column + 1))[:, 0]
                own[i] -= value
            errors[block] = beside(errors, own)


class RotatedCompensation:
    """This rounds for a rotated recipe, whose outlier columns are not among those that are rounded.

    They take up whatever part of the error follows from them. So the rounding sees only the moments that are left.
    """

    def __init__(self, moments: Array, tokens: int, recipe: Recipe, *, damped: bool = False) -> None:
        k, outliers = len(moments), np.array(recipe.columns, np.intp)
        gain = (recipe.gain * signs(k)).astype(np.float32)
        gain[outliers] = 0
        gain = beside(moments, gain)
        fill_diagonal(moments, damped_diagonal(k, tokens, 0 if damped else CHANCE) * column_energy(moments, tokens))
        crossed = rotate(moments[outliers] * gain)  # [O,K]
        among_outliers = on_host(moments[outliers][:, outliers]).astype(np.float64)
        self._taken_up = np.linalg.solve(among_outliers, on_host(crossed)).astype(np.float32)
        blocks = [slice(start, start + _FACTOR_BLOCK) for start in range(0, k, _FACTOR_BLOCK)]
        for matrix, rows in product((moments, moments.T), blocks):
            matrix[rows] = rotate(matrix[rows] * gain)
        taken_up = beside(moments, self._taken_up)
        for rows in blocks:
            moments[rows] -= crossed[:, rows].T @ taken_up
        self._rest = Compensation(moments, tokens, replace(recipe, columns=(), gain=1.0), damped=True)

    def __call__(self, units: Array, kept: np.ndarray) -> tuple[Grid, Array, np.ndarray]:
        grid, levels, _ = self._rest(units, kept[:, :0])
        taken_up = on_host((units - levels) @ beside(units, self._taken_up).T)
        return grid, levels, (kept + taken_up).clip(-LARGEST_KEPT, LARGEST_KEPT)
