"""Whether two models' embeddings give each sample the same nearest neighbours."""

import numpy as np

NEIGHBOURS = 10
MOST_SAMPLES = 10_000
_ROWS_AT_ONCE = 256


def neighbour_overlap(source: np.ndarray, quantized: np.ndarray) -> float | None:
    """Return the mean share of a sample's nearest neighbours by cosine that both have. Repeated samples count once."""
    distinct = np.sort(np.unique(source, axis=0, return_index=True)[1])
    if len(distinct) <= NEIGHBOURS + 1:  # Any model would find all the others.
        return None
    before, after = _nearest(source[distinct]), _nearest(quantized[distinct])
    return float((before[:, :, None] == after[:, None, :]).any(-1).mean())


def _nearest(vectors: np.ndarray) -> np.ndarray:
    vectors = vectors.astype(np.float64)
    unit = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.finfo(np.float64).tiny)
    found = []
    for first in range(0, len(unit), _ROWS_AT_ONCE):
        distances = -unit[first : first + _ROWS_AT_ONCE] @ unit.T
        np.fill_diagonal(distances[:, first:], np.inf)
        found.append(np.argpartition(distances, NEIGHBOURS, axis=1)[:, :NEIGHBOURS].copy())
    return np.concatenate(found)
