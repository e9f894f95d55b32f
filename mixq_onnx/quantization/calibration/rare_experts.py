"""This module gives an expert that calibration seldom or never reached the statistics of its siblings."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mixq_onnx.ops.experts import UP
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.quantization.calibration.statistics import ColumnStats, Statistics

ENOUGH_TOKENS = 32
"""An expert with fewer borrows statistics that count as the rest."""
_LENDERS = 3  # siblings whose sampled rows are borrowed too


def with_borrowed(statistics: Statistics, layers: Sequence[Layer]) -> tuple[Statistics, list[str]]:
    """Return statistics for every expert of each mixture that was reached, and a note if any had to borrow."""
    stacks = defaultdict(list)
    for layer in layers:
        if layer.expert:
            stacks[layer.expert.mixture, layer.expert.side].append(layer.key)
    filled, tokens = dict(statistics), list[int]()
    for (_, side), keys in stacks.items():
        if not (seen := sorted((statistics[key] for key in keys if key in statistics), key=lambda x: -x.rows)):
            continue
        sampled = tuple(read for stats in seen[:_LENDERS] for read in stats.sampled)
        pool = replace(ColumnStats.merged([replace(stats, sampled=()) for stats in seen]), sampled=sampled)
        for key in keys:
            rows = statistics[key].rows if key in statistics else 0
            if rows < ENOUGH_TOKENS:
                loan = _loan(pool, ENOUGH_TOKENS - rows, same_columns=side == UP)
                filled[key] = statistics[key] + loan if key in statistics else loan
            tokens += [rows] * (side == UP)
    if not (rare := sum(rows < ENOUGH_TOKENS for rows in tokens)):
        return filled, []
    return filled, [
        f"Calibration sent fewer than {ENOUGH_TOKENS} tokens to {rare} of {len(tokens)} experts, and none to "
        f"{tokens.count(0)} of them. They borrow their siblings' statistics. More varied samples would reach them."
    ]


def _loan(pool: ColumnStats, rows: int, *, same_columns: bool) -> ColumnStats:
    """Return the pool as if it had so many rows.

    All first layers read the same columns. A second layer's are its own, so it borrows only their typical size.
    """
    part = np.float32(rows / max(pool.rows, 1))
    peak, share, share_squared, mean = pool.peak, part * pool.share, part * pool.share_squared, pool.mean
    if not same_columns:
        peak, share, share_squared = (np.full_like(sums, sums.mean()) for sums in (peak, share, share_squared))
        mean = np.zeros_like(mean)
    return ColumnStats(rows, 0, peak, share, share_squared, mean, pool.energy, pool.sampled)
