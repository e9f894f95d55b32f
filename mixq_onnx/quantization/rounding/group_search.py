"""This module rounds a group of 4-bit weights on many grids at once, and keeps the best grid for each channel.

A grid that is fixed beforehand fits weights that compensation then moves. Here each candidate is tried on the weights
as they have become, and judged by the output error that it really leaves. Among so many, one always happens to have
its levels near those few weights. A second sweep then tries each group again, with all the others as they stand.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mixq_onnx.ops.int4 import TOP, Int4Grid, valid_base, valid_step

_STEP_CHANGES = np.arange(-2, 2, dtype=np.float32)[:, None, None]  # beside the step that spans the group
_SHIFTS = np.arange(-3.5, 4, dtype=np.float32)[:, None]  # of the base, in units of _SHIFT
_SHIFT = 3 / 16  # of a step


class _RoundedGroup(NamedTuple):
    step: np.ndarray  # [N]
    base: np.ndarray  # [N]
    levels: np.ndarray  # [columns,N]
    loss: np.ndarray  # [N]


class GroupSearch:
    """This rounds the columns that are not outliers, in an order in which those of a group follow each other."""

    def __init__(self, factor: np.ndarray, importance: np.ndarray, columns: np.ndarray, group_size: int) -> None:
        """`factor` and `importance` are L and D of gptq.py, and `columns` has the numbers, all in that order."""
        self._factor, self._importance, self._group_size = factor, importance, group_size
        groups = columns // group_size
        starts = np.flatnonzero(np.diff(groups, prepend=-1))
        self._groups = [(groups[start], slice(start, end)) for start, end in pairwise([*starts, len(groups)])][::-1]

    def __call__(self, errors: np.ndarray, k: int) -> tuple[Int4Grid, np.ndarray]:
        """Turn weights [columns,N] into their errors, and return the grid of a layer of `k` columns and the levels."""
        shape = errors.shape[1], math.ceil(k / self._group_size)
        grid = Int4Grid(np.ones(shape, np.float32), np.zeros(shape, np.float32), self._group_size, k)
        levels, misses = np.empty_like(errors), np.empty_like(errors)
        for group, own in self._groups:
            within = np.triu(self._factor[own, own].T)
            from_earlier = self._factor[own.stop :, own].T @ errors[own.stop :]
            found = _round_group(errors[own] + np.linalg.inv(within) @ from_earlier, within, self._importance[own])
            grid.step[:, group], grid.base[:, group], levels[own], _ = found
            errors[own] -= found.levels
            misses[own] = within @ errors[own] + from_earlier
        for group, own in self._groups:
            errors[own] += self._improve(grid, group, own, levels, misses)
        return grid, levels

    def _improve(self, grid: Int4Grid, group: int, own: slice, levels: np.ndarray, misses: np.ndarray) -> np.ndarray:
        """Round a group again where that lowers the whole loss, and return what its errors change by."""
        reach = np.tril(self._factor[own, : own.stop], own.start)  # how its errors enter each column's miss
        weighted = reach * self._importance[: own.stop]
        moments = weighted.astype(np.float64) @ reach.T
        slope = weighted @ misses[: own.stop]
        shift = (np.linalg.inv(moments) @ slope).astype(np.float32)  # from its levels to its best unrounded weights
        root = np.linalg.cholesky(moments).astype(np.float32)
        found = _round_group(levels[own] + shift, (root / root.diagonal()).T, root.diagonal() ** 2)
        better = found.loss < np.einsum("cn,cn->n", shift, slope)
        grid.step[better, group], grid.base[better, group] = found.step[better], found.base[better]
        change = np.where(better, levels[own] - found.levels, 0)
        levels[own] -= change
        misses[: own.stop] += reach.T @ change
        return change


def _round_group(weights: np.ndarray, feedback: np.ndarray, importance: np.ndarray) -> _RoundedGroup:
    """Round `weights` [columns,N] from the last column to the first.

    `feedback[i, j]` is how much of column j's error column i makes up for, for j after i. The loss is the sum of what
    each column then misses its aim by, squared and times its `importance`.
    """
    low, high = weights.min(0), weights.max(0)
    step = valid_step((high - low) / TOP + _STEP_CHANGES)
    base = valid_base((high + low - TOP * step) / 2 + _SHIFTS * np.maximum(_SHIFT * step, 1), step)
    step, base = (np.broadcast_to(part, base.shape).reshape(-1, len(low)) for part in (step, base))  # [candidates,N]

    errors, loss = np.empty((len(weights), *step.shape), np.float32), np.zeros_like(step)
    for column in reversed(range(len(weights))):
        made_up = (feedback[column, column + 1 :] @ errors.reshape(len(weights), -1)[column + 1 :]).reshape(step.shape)
        above_base = weights[column] - base
        codes = np.rint((above_base + made_up) / step).clip(0, TOP)
        np.subtract(above_base, codes * step, out=errors[column])
        made_up += errors[column]
        loss += importance[column] * np.square(made_up, out=made_up)
    best = loss.argmin(0), np.arange(len(low))
    return _RoundedGroup(step[best], base[best], np.rint(weights - errors[:, *best]), loss[best])
