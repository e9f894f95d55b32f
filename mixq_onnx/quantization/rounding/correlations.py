"""This module turns an input's second moments, summed over some tokens, into damped correlations, and factors them."""

import numpy as np

from mixq_onnx.quantization.calibration.directions import floored
from mixq_onnx.quantization.rounding.cholesky import cholesky_in_place
from mixq_onnx.support.arrays import Array, beside, fill_diagonal, on_host

_LEAST_DAMPING = 0.01
CHANCE = 0.25
"""The strength of damping with which weights are rounded."""
LARGEST_KEPT = float(np.finfo(np.float16).max)


def column_energy(moments: Array, tokens: int) -> np.ndarray:
    return floored(on_host(moments.diagonal()), tokens)


def column_sizes(moments: Array, tokens: int) -> np.ndarray:
    return np.sqrt(column_energy(moments, tokens)).astype(np.float32)


def damped_diagonal(k: int, tokens: int, strength: float) -> float:
    """Return a column's damped correlation with itself. The fewer tokens for each column, the more is chance."""
    return 1 + _LEAST_DAMPING + strength * k / max(tokens, 1)


def factor_correlations(moments: Array, sizes: np.ndarray, diagonal: float) -> None:
    """Turn `moments` into correlations with this diagonal, and leave their Cholesky factor in the lower triangle."""
    moments /= beside(moments, sizes)
    moments /= beside(moments, sizes[:, None])
    fill_diagonal(moments, diagonal)
    cholesky_in_place(moments)
