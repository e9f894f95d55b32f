"""Whether two models put samples in the same order by their scores."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mixq_onnx.data.feeds import spaced

_LARGEST_GROUP = 20_000  # Every pair is looked at.


@dataclass(frozen=True)
class Reordered:
    """A group whose order changed."""

    group: str
    samples: int
    swapped_pairs: int
    best_changed: bool


def rank_metrics(
    source: np.ndarray, quantized: np.ndarray, groups: Sequence[str | None]
) -> tuple[dict[str, float], tuple[Reordered, ...]]:
    """Return the means over the groups that have an order, and the groups in which it changed, the worst first."""
    members = defaultdict(list)
    for row, group in enumerate(groups):
        members[group].append(row)
    agreements, changed = [], []
    for group, rows in members.items():
        before, after = (scores[spaced(rows, _LARGEST_GROUP)] for scores in (source, quantized))
        pairs, swapped = _pairs(before, after)
        if pairs:
            agreements.append(1 - swapped / pairs)
        if swapped and group is not None:
            changed.append(Reordered(group, len(rows), swapped, bool(before[after.argmax()] < before.max())))
    if not agreements:
        return {}, ()
    metrics = {"rank_agreement": float(np.mean(agreements))}
    if None not in members:
        metrics["same_order"] = 1 - len(changed) / len(agreements)
        metrics["same_best"] = 1 - sum(group.best_changed for group in changed) / len(agreements)
    return metrics, tuple(sorted(changed, key=lambda group: (not group.best_changed, -group.swapped_pairs)))


def _pairs(before: np.ndarray, after: np.ndarray) -> tuple[int, int]:
    """Count the pairs that the source orders, and those of them that the other model ties or reverses."""
    pairs = swapped = 0
    for old, new in zip(before, after, strict=True):
        lower = after[before < old]
        pairs, swapped = pairs + len(lower), swapped + int(np.count_nonzero(lower >= new))
    return pairs, swapped
