"""This module is normal effort's rounding: each block of columns makes up for the error of those before it.

That is GPTQ's idea, for an input whose moments are taken to be D + U U', with a diagonal D and a few directions U. All
that later columns need to know of a channel's errors e so far is then s = e U. They make the rest of the output's error
least if they move by s (I + U' D^-1 U)^-1 U' D^-1, where U and D now have only the columns that are left. So a step is
two thin products, and neither K x K moments nor a second pass over the samples are needed.

Columns are rounded a block at a time, the most energetic first. The outlier columns come last, and aren't rounded.
"""

from itertools import product

import numpy as np

from mixq_onnx.ops.int4 import TOP, Int4Grid, valid_base, valid_step
from mixq_onnx.ops.rotation import block_means, rotate, signs
from mixq_onnx.ops.weights import Grid
from mixq_onnx.quantization.calibration.directions import MOST_ROWS
from mixq_onnx.quantization.calibration.statistics import ColumnStats
from mixq_onnx.quantization.planning.recipes import Recipe
from mixq_onnx.quantization.rounding.correlations import CHANCE, LARGEST_KEPT, damped_diagonal
from mixq_onnx.support.arrays import Array, beside, by_rows, library_of, on_host

_MOST_BLOCKS, _SMALLEST_BLOCK = 64, 32  # A column gets no feedback from its own block, so that is a small part of K.
_MOST_STREAMS = 2  # of a weight that is read in many places. The others' moments count as diagonal.
# A 4-bit group tries these grids: a share of the step that spans it, and a shift of the base in steps.
_STEP_SHARES, _SHIFTS = np.array([*product((1, 0.93, 0.86), (0, -0.25, 0.25))], np.float32).T[:, :, None]


def low_rank_moments(stats: ColumnStats) -> tuple[np.ndarray, np.ndarray]:
    """Return U [K,R] and D [K], which is damped."""
    k, energy = len(stats.share), stats.wary_share()
    parts = (read() for read in stats.directions[:_MOST_STREAMS])
    directions = np.concatenate([np.zeros((k, 0)), *parts], axis=1, dtype=np.float32)
    diagonal = np.maximum(energy - np.einsum("kr,kr->k", directions, directions), 0)
    return directions, diagonal + (damped_diagonal(k, min(stats.rows, MOST_ROWS), CHANCE) - 1) * energy


class LowRankCompensation:
    """This is a `Rounder` for all the layers of one recipe."""

    def __init__(self, stats: ColumnStats, recipe: Recipe) -> None:
        k, outliers, self._choice = len(stats.share), np.array(recipe.columns, np.intp), recipe.choice
        (directions, diagonal), energy = low_rank_moments(stats), stats.wary_share()

        weighted = directions[outliers].astype(np.float64) / diagonal[outliers, None]
        inverse = np.linalg.inv(np.eye(directions.shape[1]) + weighted.T @ directions[outliers])
        self._of_outliers = (weighted @ inverse).astype(np.float32)

        gain = np.broadcast_to(recipe.gain, k).astype(np.float32)
        gain[outliers] = 0
        directions, diagonal, energy = directions * gain[:, None], diagonal * gain**2, energy * gain**2
        if recipe.choice.rotate:
            directions, diagonal = rotate(directions.T * signs(k)).T, block_means(diagonal)
        self._directions, self._diagonal = directions, np.maximum(diagonal, 1e-12 * diagonal.max(), dtype=np.float32)

        size = self._choice.grid_options(k).get("group_size") or max(k // _MOST_BLOCKS, _SMALLEST_BLOCK)
        self._blocks, self._feedback = list[slice](), np.empty(directions.shape, np.float32)
        for block in sorted((slice(at, at + size) for at in range(0, k, size)), key=lambda own: energy[own].sum()):
            # Going from the last block to the first, each joins the columns that are left (Woodbury's identity).
            reach = directions[block] @ inverse
            feedback = np.linalg.solve(np.diag(self._diagonal[block]) + reach @ directions[block].T, reach)
            inverse -= reach.T @ feedback
            self._blocks.insert(0, block)
            self._feedback[block] = feedback

    def __call__(self, units: Array, kept: np.ndarray) -> tuple[Grid, Array, np.ndarray]:
        (n, k), kind, weights = units.shape, self._choice.op.grid, by_rows(units.T)
        options = self._choice.grid_options(k)
        grid = Int4Grid.blank(units, n, k, **options) if kind.affine else kind.fit(units, **options)
        directions, diagonal, feedback = (beside(units, x) for x in (self._directions, self._diagonal, self._feedback))
        levels = library_of(units).empty_like(weights)
        so_far = beside(units, np.zeros((directions.shape[1], len(units)), np.float32))
        candidates = beside(units, _STEP_SHARES), beside(units, _SHIFTS)
        for block in self._blocks:
            aim = weights[block] + feedback[block] @ so_far
            if isinstance(grid, Int4Grid):
                group = block.start // grid.group_size
                grid.step[:, group], grid.base[:, group] = _best_grid(aim, diagonal[block], *candidates)
            levels[block] = grid.nearest(aim.T, block).T
            so_far += directions[block].T @ (weights[block] - levels[block])
        return grid, levels.T, (kept + (self._of_outliers @ on_host(so_far)).T).clip(-LARGEST_KEPT, LARGEST_KEPT)


def _best_grid(weights: Array, importance: Array, step_shares: Array, shifts: Array) -> tuple[Array, Array]:
    """Return each channel's step and base for a group's weights [columns,N]."""
    xp = library_of(weights)
    low, high = xp.amin(weights, 0), xp.amax(weights, 0)
    step = valid_step((high - low) / TOP * step_shares)  # [candidates,N]
    base = valid_base((high + low - TOP * step) / 2 + shifts * step, step)
    missed = weights - base[:, None]
    missed /= step[:, None]
    codes = missed.round()
    missed -= xp.clip(codes, 0, TOP, out=codes)
    missed *= missed
    best = (importance @ missed * step**2).argmin(0), xp.arange(len(low), device=low.device)
    return step[best], base[best]
