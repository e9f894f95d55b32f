"""This module turns an input's second moments, summed over some tokens, into damped correlations, and factors them."""

import numpy as np

from mixq_onnx.quantization.rounding.cholesky import cholesky_in_place

_LEAST_DAMPING = 0.01
_ENERGY_FLOOR = 0.01  # of the median, lest a column that calibration hardly saw take huge corrections


def column_energy(moments: np.ndarray, tokens: int) -> np.ndarray:
    """Return each column's sum of squares, raised a little so that none is 0."""
    energy = moments.diagonal()
    return energy + max(_ENERGY_FLOOR * np.median(energy), 1e-12 * tokens, 1e-12)


def column_sizes(moments: np.ndarray, tokens: int) -> np.ndarray:
    return np.sqrt(column_energy(moments, tokens)).astype(np.float32)


def damped_diagonal(k: int, tokens: int, strength: float) -> float:
    """Return a column's damped correlation with itself. The fewer tokens for each column, the more is chance."""
    return 1 + _LEAST_DAMPING + strength * k / max(tokens, 1)


def factor_correlations(moments: np.ndarray, sizes: np.ndarray, diagonal: float) -> None:
    """Turn `moments` into correlations with this diagonal, and leave their Cholesky factor in the lower triangle."""
    moments /= sizes
    moments /= sizes[:, None]
    np.fill_diagonal(moments, diagonal)
    cholesky_in_place(moments)
