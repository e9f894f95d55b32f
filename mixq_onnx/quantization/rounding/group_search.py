"""This module rounds a group of 4-bit weights on many grids at once, and keeps the best grid for each channel.

A grid that is fixed beforehand fits weights that compensation then moves. Here each candidate is tried on the weights
as they have become, and judged by the output error that it really leaves. Among so many, one always happens to have
its levels near those few weights. A second sweep then tries each group again, with all the others as they stand.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mixq_onnx.ops.int4 import TOP, Int4Grid, valid_base, valid_step
from mixq_onnx.support.arrays import Array, beside, copy_as, library_of

_STEP_CHANGES = np.arange(-2, 2, dtype=np.float32)[:, None, None]  # beside the step that spans the group
_SHIFTS = np.arange(-3.5, 4, dtype=np.float32)[:, None]  # of the base, in units of _SHIFT
_SHIFT = 3 / 16  # of a step
_BLOCK = 16  # columns, whose errors for all candidates fit the processor's cache


class _RoundedGroup(NamedTuple):
    step: Array  # [N]
    base: Array  # [N]
    levels: Array  # [columns,N]
    loss: Array  # [N]


class GroupSearch:
    """This rounds the columns that are not outliers, in an order in which those of a group follow each other."""

    def __init__(self, factor: Array, importance: Array, columns: np.ndarray, group_size: int) -> None:
        """`factor` and `importance` are L and D of gptq.py, and `columns` has the numbers, all in that order."""
        self._factor, self._importance, self._group_size = factor, importance, group_size
        groups = columns // group_size
        starts = np.flatnonzero(np.diff(groups, prepend=-1))
        self._groups = [(int(groups[at]), slice(at, end)) for at, end in pairwise([*starts, len(groups)])][::-1]

    def __call__(self, errors: Array, k: int) -> tuple[Int4Grid, Array]:
        """Turn weights [columns,N] into their errors, and return the grid of a layer of `k` columns and the levels."""
        xp, grid = library_of(errors), Int4Grid.blank(errors, errors.shape[1], k, self._group_size)
        levels, misses = xp.empty_like(errors), xp.empty_like(errors)
        for group, own in self._groups:
            within = xp.triu(self._factor[own, own].T)
            from_earlier = self._factor[own.stop :, own].T @ errors[own.stop :]
            found = _round_group(errors[own] + xp.linalg.inv(within) @ from_earlier, within, self._importance[own])
            grid.step[:, group], grid.base[:, group] = found.step, found.base
            levels[own] = found.levels
            errors[own] -= found.levels
            misses[own] = within @ errors[own] + from_earlier
        for group, own in self._groups:
            errors[own] += self._improve(grid, group, own, levels, misses)
        return grid, levels

    def _improve(self, grid: Int4Grid, group: int, own: slice, levels: Array, misses: Array) -> Array:
        """Round a group again where that lowers the whole loss, and return what its errors change by."""
        xp = library_of(levels)
        reach = xp.tril(self._factor[own, : own.stop], int(own.start))  # how its errors enter each column's miss
        weighted = reach * self._importance[: own.stop]
        moments = copy_as(weighted, "float64") @ copy_as(reach, "float64").T
        slope = weighted @ misses[: own.stop]
        # This leads from its levels to its best unrounded weights.
        shift = copy_as(xp.linalg.inv(moments) @ copy_as(slope, "float64"), "float32")
        root = copy_as(xp.linalg.cholesky(moments), "float32")
        found = _round_group(levels[own] + shift, (root / root.diagonal()).T, root.diagonal() ** 2)
        better = found.loss < (shift * slope).sum(0)
        for stored, new in (grid.step, found.step), (grid.base, found.base):
            stored[:, group] = xp.where(better, new, stored[:, group])
        change = (levels[own] - found.levels) * better
        levels[own] -= change
        misses[: own.stop] += reach.T @ change
        return change


def _round_group(weights: Array, feedback: Array, importance: Array) -> _RoundedGroup:
    """Round `weights` [columns,N] from the last column to the first.

    `feedback[i, j]` is how much of column j's error column i makes up for, for j after i, and 1 for j equal to i. The
    loss is the sum of what each column then misses its aim by, squared and times its `importance`.
    """
    xp, (count, n) = library_of(weights), weights.shape
    step, base = _candidates(xp.amin(weights, 0), xp.amax(weights, 0))
    # [columns,candidates*N], in steps. A column's weights turn into its errors once it is rounded.
    errors = weights[:, None] - base
    errors /= step
    errors = errors.reshape(count, -1)
    loss = xp.zeros_like(errors[0])
    for end in range(count, 0, -_BLOCK):
        start = max(0, end - _BLOCK)
        misses = feedback[start:end, end:] @ errors[end:]
        for column in reversed(range(start, end)):
            miss = misses[column - start]
            miss += feedback[column, column:end] @ errors[column:end]
            codes = miss.round().clip(0, TOP)
            miss -= codes
            errors[column] -= codes
        misses *= misses
        loss += importance[start:end] @ misses
    loss = loss.reshape(step.shape) * step**2
    best = loss.argmin(0), xp.arange(n, device=loss.device)
    levels = weights - errors.reshape(count, -1, n)[:, *best] * step[best]
    return _RoundedGroup(step[best], base[best], levels.round(), loss[best])


def _candidates(low: Array, high: Array) -> tuple[Array, Array]:
    """Return the steps and the bases [candidates,N] of the grids to try for weights in this range."""
    step = valid_step((high - low) / TOP + beside(low, _STEP_CHANGES))
    base = valid_base((high + low - TOP * step) / 2 + beside(low, _SHIFTS) * (_SHIFT * step).clip(1, None), step)
    return library_of(low).broadcast_to(step, base.shape).reshape(-1, len(low)), base.reshape(-1, len(low))
