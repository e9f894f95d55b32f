"""What planning makes of a scheme. It all follows from the scheme's weight format and its rounding of activations."""

from collections.abc import Iterable
from typing import NamedTuple

from mixq_onnx.metrics.thresholds import COARSE, Thresholds
from mixq_onnx.ops import SCHEMES, Experts, Linear, op_of

DEFAULT_SCHEME = "w8a8"
MIXED_SCHEMES = ("w8a8", "w8a16", "w4a8", "w4a16")
"""A budget mixes these. It leaves out fp8, which has w8a8's size and more error, and needs a newer GPU."""


class BitLimits(NamedTuple):
    """How many bits a layer may store for each weight, with its outlier columns."""

    most: float
    """What `--outliers auto` may store."""
    usual_rotated: float
    """What it usually stays within for a rotated layer."""
    most_mean: float
    """What high effort may store, as a mean over all layers."""


_LIMITS = {8: BitLimits(10.0, 9.0, 10.0), 4: BitLimits(5.5, 5.4, 5.3)}


def bit_limits(op: Linear) -> BitLimits:
    return _LIMITS[op.grid.bits]


def is_coarse(op: Linear) -> bool:
    """Return whether rounding the weights is by far the larger part of the error."""
    return op.grid.bits < 8


def gains_by_rotation(op: Linear) -> bool:
    """Return whether one large weight coarsens its whole channel, as it does with neither groups nor an exponent."""
    return not op.grid.grouped and not op.grid.is_fp8()


def is_peak_bound(op: Linear) -> bool:
    """Return whether the error follows a token's largest value, and not its energy."""
    return op.rows is not None and not op.grid.is_fp8() and not is_coarse(op)


def weight_only_scheme(op: Linear) -> str:
    """Return the scheme that stands in where a layer's input is unknown: the closest with float activations."""
    options = {name: scheme.grid for name, scheme in SCHEMES.items() if not scheme.rows}
    return max(options, key=lambda name: (options[name] is op.grid, options[name].bits == op.grid.bits))


def default_thresholds(op_types: Iterable[str]) -> Thresholds:
    """Return what a model is held to where the user sets nothing, which follows from the coarsest of its ops."""
    layers = (op.layer if isinstance(op, Experts) else op for op in map(op_of, op_types))
    return COARSE if any(isinstance(op, Linear) and is_coarse(op) for op in layers) else Thresholds()
