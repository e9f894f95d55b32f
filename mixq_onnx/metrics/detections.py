"""Judging a detector by the objects that it finds.

Its queries come in no particular order, and most find nothing. The box of such a query may jump across the picture
after the slightest change, and nobody ever sees it. So the two models' queries are paired first, and some boxes are
left out of the usual metrics. If most boxes jump they all count, so a broken model fails even where nothing is found.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mixq_onnx.metrics.queries import CONFIDENT, Arrays, Detector, Queries, has_no_object_class
from mixq_onnx.metrics.sums import Mean

_LIKELY = CONFIDENT / 2  # A counterpart needs only this, so that a score near the limit may cross it.
_SAME_BOX = 0.5  # IoU
_ALIKE = 0.1  # Of the mean squared distance between two queries.


@dataclass
class Detections:
    """Call `add` for each sample."""

    output: str | None = None
    """The output that reports these metrics: the boxes."""
    same: Mean = field(default_factory=Mean)
    iou: Mean = field(default_factory=Mean)
    place: str = ""
    """The picture with the most detections that only one model has."""
    _most_unmatched: int = 0

    def add(self, feed: Arrays, expected: Arrays, actual: Arrays, origin: str) -> tuple[Arrays, Arrays]:
        """Return the second model's outputs in the order of the source's queries, and which queries to judge in each.

        The outputs of a model that is no detector stay as they are.
        """
        detector = Detector.among(feed, expected)
        if detector is None or not detector.can_read(expected, actual):
            return actual, {}
        self.output, pictures = detector.boxes, len(expected[detector.boxes])
        orders, steady, scored = [], [], []
        for row in range(pictures):
            source, quantized = detector.read(expected, actual, row)
            matches = self._match(source, quantized, origin if pictures == 1 else f"{origin}, row {row}")
            orders.append(order := _pair_queries(source, quantized, matches))
            steady.append(kept := _without_strays(source, quantized, order))
            # Under a softmax, the scores of all queries with no object are alike, wherever their boxes are.
            scored.append(kept | has_no_object_class(source.scores))
        paired = {name: actual[name][np.arange(pictures)[:, None], orders] for name in detector.by_query}
        judged = {name: np.stack(scored if name == detector.scores else steady) for name in detector.by_query}
        return {**actual, **paired}, judged

    def metrics(self) -> dict[str, Any]:
        """Return the metrics by their names in OutputMetrics."""
        return {"detections": self.same.count, "same_detections": self.same.value, "box_iou": self.iou.value}

    def _match(self, source: Queries, quantized: Queries, place: str) -> dict[int, int]:
        """Count the confident detections of either model, and return the queries of those that both have."""
        matches: dict[int, int] = {}
        for query in _by_confidence(source):
            if (other := _counterpart(source, query, quantized, [*matches.values()])) is not None:
                matches[query] = other
        for other in _by_confidence(quantized):
            found = _counterpart(quantized, other, source, [*matches])
            if found is not None and other not in matches.values():
                matches[found] = other
        ours, theirs = [*matches], [*matches.values()]
        unmatched = int(np.delete(source.is_confident, ours).sum() + np.delete(quantized.is_confident, theirs).sum())
        self.same.add(np.repeat([1, 0], [len(matches), unmatched]))
        self.iou.add(_iou(source.corners[ours], quantized.corners[theirs]))
        if unmatched > self._most_unmatched:
            self._most_unmatched, self.place = unmatched, place
        return matches


def _by_confidence(queries: Queries) -> list[int]:
    return [int(query) for query in np.argsort(-queries.confidence)[: queries.is_confident.sum()]]


def _counterpart(own: Queries, query: int, other: Queries, taken: list[int]) -> int | None:
    """Return the other model's query that has the same object, if there is one."""
    overlap, chance = _iou(own.corners[query], other.corners), other.chances[:, own.classes[query]]
    fit = np.where((overlap >= _SAME_BOX) & (chance >= _LIKELY), overlap - abs(chance - own.confidence[query]) + 1, 0)
    fit[taken] = 0
    return int(fit.argmax()) if fit.any() else None


def _iou(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the intersection over the union of boxes [..., 4]. Equal boxes have 1, even if they have no area."""
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    shared = sides.clip(0).prod(-1)
    union = sum((box[..., 2:] - box[..., :2]).clip(0).prod(-1) for box in (first, second)) - shared
    return np.where((first == second).all(-1), 1, shared / np.maximum(union, 1e-30))


def _pair_queries(source: Queries, quantized: Queries, matches: dict[int, int]) -> np.ndarray:
    """Return the second model's query for each of the source's.

    Besides the matched detections, a query changes its place only for one that is plainly the same. The nearest of
    hundreds would be fairly near in a broken model too.
    """
    distance = _distances(source.corners, quantized.corners) + _distances(source.scores, quantized.scores)
    queries, nearest = np.arange(len(distance)), distance.argmin(1)
    is_plain = distance.min(1) < np.minimum(2 * _ALIKE, distance.diagonal() / 4)
    is_alike = is_plain & (distance.argmin(0)[nearest] == queries)
    order = np.full(len(queries), -1)
    order[[*matches]] = [*matches.values()]
    for wanted, allowed in ((nearest, is_alike), (queries, True)):
        free = allowed & (order < 0) & ~np.isin(wanted, order)
        order[free] = wanted[free]
    order[order < 0] = np.setdiff1d(queries, order)
    return order


def _distances(source: np.ndarray, quantized: np.ndarray) -> np.ndarray:
    """Return the squared distance of each row to each, over the mean of those among the source's rows."""
    source, quantized = (rows - source.mean(0) for rows in (source, quantized))
    ours, theirs = (np.square(rows).sum(1) for rows in (source, quantized))
    products = np.einsum("ik,jk->ij", source, quantized)
    return np.asarray((ours[:, None] + theirs - 2 * products) / max(2 * ours.mean(), 1e-30))


def _without_strays(source: Queries, quantized: Queries, order: np.ndarray) -> np.ndarray:
    """Return which queries to judge: all but those whose box moved away while neither model is confident of it."""
    moved = quantized.corners[order]
    is_away = (_iou(source.corners, moved) < _SAME_BOX) & (_distances(source.corners, moved).diagonal() > _ALIKE)
    is_stray = is_away & ~source.is_confident & ~quantized.is_confident[order]
    return np.asarray(~is_stray | (is_stray.mean() > 1 / 2))
