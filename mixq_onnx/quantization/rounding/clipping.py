"""This module searches for 4-bit grids that give up a group's extremes for finer steps.

A plan without "refined_rounding" gets its grids this way, before any rounding.
"""

import numpy as np

from mixq_onnx.ops.int4 import Int4Grid

# The shares of a group's range that are cut off its low and its high end.
_CUTS = [(0.0, 0.0), (0.0, 0.06), (0.06, 0.0), (0.04, 0.04), (0.0, 0.14), (0.14, 0.0), (0.08, 0.08)]
_CHUNK = 1 << 16  # weights at a time, which stay in the cache for all candidates


def clipped_grid(units: np.ndarray, importance: np.ndarray, group_size: int) -> Int4Grid:
    """Return the grid with the least squared error, where each column counts by its `importance`."""
    n, k = units.shape
    padding = -k % group_size
    counts = np.pad(importance, (0, padding)).astype(np.float32).reshape(-1, group_size).T[:, None]  # [size,1,G]
    # Column-major, since compensated rounding reads one group at a time.
    step, base = (np.empty((n, counts.shape[-1]), np.float32, order="F") for _ in range(2))
    for start in range(0, n, rows := max(1, _CHUNK // k)):
        part = np.pad(units[start : start + rows], ((0, 0), (0, padding)), "edge")
        part = np.ascontiguousarray(part.reshape(len(part), -1, group_size).transpose(2, 0, 1))  # [size,rows,G]
        low, high = part.min(0), part.max(0)
        span = high - low
        grids = [Int4Grid.spanning(low + a * span, high - b * span, group_size, k) for a, b in _CUTS]
        best = np.argmin([_error(part, counts, grid) for grid in grids], 0)
        step[start : start + rows] = np.choose(best, [grid.step for grid in grids])
        base[start : start + rows] = np.choose(best, [grid.base for grid in grids])
    return Int4Grid(step, base, group_size, k)


def _error(part: np.ndarray, counts: np.ndarray, grid: Int4Grid) -> np.ndarray:
    codes = part - grid.base
    codes /= grid.step
    codes -= np.rint(codes).clip(0, 15)
    codes *= codes
    codes *= counts
    return codes.sum(0) * grid.step**2
