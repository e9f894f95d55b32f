"""This module lets a layer make up for the error that the layers before it have put into its input.

With the source's input X and the input Y that the rounded layers give, the weights whose output for Y comes closest to
X W' are W + W C', where C = (Y'Y)^-1 Y'(X - Y). Those are then rounded (after GPTAQ and Qronos, both 2025).
"""

import numpy as np

from mixq_onnx.quantization.rounding.cholesky import cholesky_in_place, solve_in_place
from mixq_onnx.quantization.rounding.gptq import energy_floor

# Part of the correction fits only the samples at hand, so a share of it does better on other input than the whole.
_SHARE = 0.6
_DAMPING, _DAMPING_PER_WIDTH = 0.01, 1.0


def drift_correction(moments: np.ndarray, drift: np.ndarray, tokens: int) -> np.ndarray:
    """Return C from Y'Y and Y'(X - Y), which is overwritten."""
    energy = moments.diagonal()
    size = np.sqrt(energy + energy_floor(energy, tokens)).astype(np.float32)
    factor = moments / size
    factor /= size[:, None]
    np.fill_diagonal(factor, 1 + _DAMPING + _DAMPING_PER_WIDTH * len(size) / max(tokens, 1))
    cholesky_in_place(factor)
    drift /= size[:, None]
    solve_in_place(factor, drift)
    drift *= _SHARE / size[:, None]
    return drift
