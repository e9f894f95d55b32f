"""This module finds the directions in which a layer's input mostly lies, in one pass and without its K x K moments.

For moments H and some test vectors T, it sums Y = H T. Then U = Y (T'Y)^-1/2 gives U U', which is the part of H that
the test vectors reveal (Nyström's approximation). They are early rows of the input itself, which already lean toward
the main directions, with each column divided by its energy so that no few large columns use them up.
"""

import numpy as np

RANK = 128
MOST_ROWS = 4096
"""More samples give so many rows between them, which bounds the time."""
_FIRST_ROWS = 2 * RANK
_ENERGY_FLOOR = 0.01  # of the median, lest a column that calibration hardly saw count as much as any other
_LEAST_EIGENVALUE = 1e-5  # of the largest. The sums are fp32, so smaller ones are noise.


def floored(energy: np.ndarray, rows: int) -> np.ndarray:
    """Return each column's sum of squares over some rows of length 1, raised a little so that none is 0."""
    return energy + max(_ENERGY_FLOOR * np.median(energy), 1e-12 * rows, 1e-12)


class Sketch:
    def __init__(self, k: int) -> None:
        self._waiting, self._energy = np.zeros((0, k), np.float32), np.zeros(k, np.float32)
        self._tests = self._sums = np.zeros((k, 0), np.float32)

    def add(self, rows: np.ndarray) -> None:
        """Take in rows of length 1."""
        self._energy += np.einsum("mk,mk->k", rows, rows)
        if self._tests.size:
            self._sums += rows.T @ (rows @ self._tests)
            return
        self._waiting = np.concatenate([self._waiting, rows])
        if len(self._waiting) >= _FIRST_ROWS:
            self._start()

    def directions(self, energy: np.ndarray) -> np.ndarray:
        """Return U [K,R] in fp16. It is scaled to the columns' `energy`, which may be that of more rows."""
        if len(self._waiting):
            self._start()
        values, vectors = np.linalg.eigh(self._tests.T.astype(np.float64) @ self._sums)
        is_clear = values > _LEAST_EIGENVALUE * values.max(initial=0)
        found = self._sums @ (vectors[:, is_clear] / np.sqrt(values[is_clear])).astype(np.float32)
        explained = np.maximum(np.einsum("kr,kr->k", found, found), self._energy)
        return (found * np.sqrt(energy / np.maximum(explained, 1e-20))[:, None]).astype(np.float16)

    def _start(self) -> None:
        rows, self._waiting = self._waiting, self._waiting[:0].copy()
        self._tests = (spaced(rows, RANK) / floored(self._energy, len(rows))).T.astype(np.float32)
        self._tests /= np.linalg.norm(rows @ self._tests, axis=0)
        self._sums = rows.T @ (rows @ self._tests)


def spaced(rows: np.ndarray, most: int) -> np.ndarray:
    """Return at most so many of the rows, evenly spaced from the first on."""
    return rows if len(rows) <= most else rows[np.arange(most) * len(rows) // most]
