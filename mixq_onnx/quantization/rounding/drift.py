"""This module lets a layer make up for the error that the layers before it have put into its input.

With the source's input X and the input Y that the rounded layers give, the weights whose output for Y comes closest to
X W' are W + W C', where C = (Y'Y)^-1 Y'(X - Y). Those are then rounded (after GPTAQ and Qronos, both 2025).
"""

from mixq_onnx.quantization.rounding.cholesky import solve_in_place
from mixq_onnx.quantization.rounding.correlations import column_sizes, damped_diagonal, factor_correlations
from mixq_onnx.support.arrays import Array, beside, copy_as

# Part of the correction fits only the samples at hand, so a share of it does better on other input than the whole.
_SHARE = 0.6
_DAMPING = 1.0  # times K / tokens


def drift_correction(moments: Array, drift: Array, tokens: int) -> Array:
    """Return C from Y'Y and Y'(X - Y), which is overwritten."""
    size, factor = column_sizes(moments, tokens), copy_as(moments, "float32")
    factor_correlations(factor, size, damped_diagonal(len(size), tokens, _DAMPING))
    drift /= beside(drift, size[:, None])
    solve_in_place(factor, drift)
    drift *= beside(drift, _SHARE / size[:, None])
    return drift
