"""This module holds what planning knows about each scheme, beyond its op."""

from collections.abc import Container
from dataclasses import dataclass

from mixq_onnx.graph.quantized import SCHEME_OF
from mixq_onnx.metrics.thresholds import COARSE, Thresholds

DEFAULT_SCHEME = "w8a8"
MIXED_SCHEMES = ("w8a8", "w8a16", "w4a8", "w4a16")
"""A budget mixes these. It leaves out fp8, which has w8a8's size and more error, and needs a newer GPU."""


@dataclass(frozen=True)
class Traits:
    bits: int
    """Of one weight alone."""
    most_bits: float
    """What `--outliers auto` may store per weight."""
    usual_bits_rotated: float
    """What it usually stays within for a rotated layer."""
    most_mean_bits: float
    """What high effort may store per weight, as a mean over all layers."""
    weight_only: str
    """Stands in where nothing is known of a layer's input."""
    peak_bound: bool
    """Whether the error follows a token's largest value, and not its energy."""
    gains_by_rotation: bool
    slow: str | None = None
    """When fp16 is faster, as the end of "the weights are ..."."""


_FLOAT_PRODUCT = "in a weight-only scheme, which is a little slower than fp16 beyond about 256 tokens a call"

TRAITS = {
    "w8a8": Traits(8, 10.0, 9.0, 10.0, "w8a16", True, True),
    "w8a16": Traits(8, 10.0, 9.0, 10.0, "w8a16", False, True, _FLOAT_PRODUCT),
    "fp8": Traits(8, 10.0, 9.0, 10.0, "w8a16", False, False),
    "w4a16": Traits(4, 5.5, 5.4, 5.3, "w4a16", False, False, _FLOAT_PRODUCT),
    "w4a8": Traits(4, 5.5, 5.4, 5.3, "w4a16", False, False),
}


def default_thresholds(op_types: Container[str]) -> Thresholds:
    """Return what a model is held to where the user sets nothing, which follows from the coarsest of its ops."""
    used = (TRAITS[scheme] for op_type, scheme in SCHEME_OF.items() if op_type in op_types)
    return COARSE if any(traits.bits < 8 for traits in used) else Thresholds()
