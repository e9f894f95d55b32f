"""Seeing an output of any rank as [batch, positions, channels], and naming a place in it."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from mixq_onnx.metrics.positions import Tokens


@dataclass(frozen=True)
class Rows:
    """This is the layout of one output in one sample."""

    real: np.ndarray  # [batch, positions], false at padding
    origin: str
    has_heads: bool
    """Whether it is [batch, heads, tokens, ...], like a cache. All the heads of a token are then one position."""

    @classmethod
    def of(cls, output: str, shape: tuple[int, ...], tokens: Tokens, dynamic_width: bool, origin: str) -> Self:
        is_cache = len(shape) in (4, 5) and bool(re.search("present|past|cache", output))
        if is_cache and len(shape) == 5:  # Older exports stack keys and values on an axis before the batch.
            shape = (shape[1], shape[0] * shape[2], *shape[3:])
        real = tokens.real(output, shape, dynamic_width)
        if real is None and is_cache:
            return cls(np.ones((shape[0], shape[2]), bool), origin, True)
        if real is None:
            per_token = len(shape) == 2 and tokens.has_one_score_each(output, shape, dynamic_width)
            positions = shape[1] if per_token else math.prod(shape[1:-1])
            batch = shape[0] if len(shape) > 1 or shape == (tokens.batch,) else 1
            return cls(np.ones((batch, positions), bool), origin, False)
        if real.ndim == 3:
            return cls(real[:, 0], origin, True)
        return cls(real.repeat(math.prod(shape[2:-1]), 1), origin, False)

    def arrange(self, array: np.ndarray) -> np.ndarray:
        if self.has_heads:
            array = np.moveaxis(array, (-4, -2), (0, 1))
        return array.reshape(*self.real.shape, -1)

    @cached_property
    def lengths(self) -> np.ndarray:
        """The number of real positions in each row of the batch."""
        return np.asarray(self.real.sum(1))

    @cached_property
    def _indices(self) -> tuple[np.ndarray, ...]:
        return np.nonzero(self.real)

    def chunks(self, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the indices of the real positions, so many at a time."""
        rows, positions = self._indices
        for start in range(0, len(rows), size):
            yield rows[start : start + size], positions[start : start + size]

    def means(self, values: np.ndarray) -> np.ndarray:
        """Return the mean in each row of the batch, given a value for each real position."""
        return np.asarray(np.bincount(self._indices[0], values, len(self.real)) / np.maximum(self.lengths, 1))

    def place(self, row: int) -> str:
        return self.origin if len(self.real) == 1 else f"{self.origin}, row {row}"

    def place_of_real(self, index: int) -> str:
        """Name a position by its index among the real ones."""
        row, position = (axis[index] for axis in self._indices)
        return self.place(row) if self.real.shape[1] == 1 else f"{self.place(row)}, position {position}"
