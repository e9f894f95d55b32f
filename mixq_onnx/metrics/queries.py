"""Recognizing a detector's outputs, and reading them as a box and the chance of each class for every query."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from mixq_onnx.data.inputs import is_float

Arrays = Mapping[str, np.ndarray]

CONFIDENT = 0.5
_MOST_CLASSES = 100_000


@dataclass(frozen=True)
class Queries:
    """This is what one model says about one picture."""

    corners: np.ndarray  # [queries, 4]: left, top, right and bottom
    chances: np.ndarray  # [queries, classes], without the class that means no object
    scores: np.ndarray  # [queries, any], as the model gives them

    @cached_property
    def classes(self) -> np.ndarray:
        return np.asarray(self.chances.argmax(1))

    @cached_property
    def confidence(self) -> np.ndarray:
        return np.asarray(self.chances.max(1))

    @cached_property
    def is_confident(self) -> np.ndarray:
        return self.confidence >= CONFIDENT


@dataclass(frozen=True)
class Detector:
    """These are the names of a detector's outputs."""

    boxes: str  # [batch, queries, 4]
    scores: str  # [batch, queries, classes], or [batch, queries]
    labels: str | None  # [batch, queries], beside scores of that shape
    by_query: tuple[str, ...]
    """All the outputs that have a row for each query."""

    @classmethod
    def among(cls, feed: Arrays, outputs: Arrays) -> Self | None:
        """Find boxes beside scores by their shapes. Names only choose among several that fit."""
        if not any(np.ndim(array) > 3 for array in feed.values()):  # There is no picture.
            return None
        arrays = {name: x for name, x in outputs.items() if isinstance(x, np.ndarray) and x.ndim > 1 and x.size}
        floats = {name: x for name, x in arrays.items() if is_float(x.dtype) and x.ndim < 4}
        fours = [name for name, x in floats.items() if x.shape[2:] == (4,) and x.shape[1] > 1]
        boxes = _named("box", fours) or _only([name for name in fours if _is_fraction(floats[name])])
        if boxes is None:
            return None
        rows = floats[boxes].shape[:2]
        by_query = [name for name, x in arrays.items() if x.shape[:2] == rows and "encoder" not in name]
        others = [name for name in by_query if name in floats and name != boxes]
        if (scores := _named("logit|score|prob", others) or _only(others)) is None:
            return None
        integers = [name for name in by_query if arrays[name].dtype.kind in "iu" and arrays[name].ndim == 2]
        return cls(boxes, scores, _only(integers) if floats[scores].ndim == 2 else None, tuple(by_query))

    def can_read(self, expected: Arrays, actual: Arrays) -> bool:
        """Return whether the outputs have the same shapes and sound values. Any others fail as they are."""
        if any(np.shape(actual[name]) != expected[name].shape for name in self.by_query):
            return False
        return all(
            np.isfinite(each[self.boxes]).all()
            and (each[self.scores] < np.inf).all()
            and (not self.labels or 0 <= each[self.labels].min() <= each[self.labels].max() < _MOST_CLASSES)
            for each in (expected, actual)
        )

    def read(self, expected: Arrays, actual: Arrays, row: int) -> tuple[Queries, Queries]:
        """Read both models' answers for one picture, in the way that fits the source's."""
        boxes, scores = (
            np.stack([each[name][row] for each in (expected, actual)]).astype(np.float64)
            for name in (self.boxes, self.scores)
        )
        scores = np.maximum(scores.reshape(*boxes.shape[:2], -1), -100)  # -inf rules a class out.
        # A centre lies beyond the size for most boxes, and a first corner never lies beyond the second.
        if (boxes[0, :, 2:] >= boxes[0, :, :2]).mean() < 0.95:
            centres, sizes = boxes[..., :2], boxes[..., 2:]
            boxes = np.concatenate([centres - sizes / 2, centres + sizes / 2], -1)
        chances = _chances(scores)
        if self.labels:
            labels = np.stack([each[self.labels][row] for each in (expected, actual)])
            chances = chances * (labels[..., None] == np.unique(labels))
        return Queries(boxes[0], chances[0], scores[0]), Queries(boxes[1], chances[1], scores[1])


def has_no_object_class(scores: np.ndarray) -> bool:
    """Return whether many of a picture's queries [queries, classes] clearly choose the last class, as DETR's do.

    Under a sigmoid, a query with no object scores low in every class.
    """
    is_clear = scores[:, -1] > (CONFIDENT if _is_fraction(scores) else 0)
    return scores.shape[1] > 1 and bool((is_clear & (scores.argmax(1) == scores.shape[1] - 1)).mean() > 1 / 4)


def _chances(scores: np.ndarray) -> np.ndarray:
    """Turn both models' scores [2, queries, classes] into chances: by a softmax, by a sigmoid, or as they are."""
    is_softmax = has_no_object_class(scores[0])
    if not _is_fraction(scores[0]):
        powers = np.exp(scores - scores.max(-1, keepdims=True)) if is_softmax else np.exp(np.minimum(scores, 100))
        scores = powers / (powers.sum(-1, keepdims=True) if is_softmax else 1 + powers)
    return scores[..., :-1] if is_softmax else scores


def _is_fraction(values: np.ndarray) -> bool:
    return bool(values.min() >= 0 and values.max() <= 1)


def _named(pattern: str, names: list[str]) -> str | None:
    return next((name for name in names if re.search(pattern, name, re.IGNORECASE)), None)


def _only(names: list[str]) -> str | None:
    return names[0] if len(names) == 1 else None
