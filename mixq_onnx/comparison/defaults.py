"""The thresholds that a model is held to when the user sets none."""

from collections.abc import Collection

from mixq_onnx.graph.quantized import SCHEME_OF
from mixq_onnx.metrics.thresholds import Thresholds
from mixq_onnx.quantization.planning.schemes import TRAITS


def default_thresholds(op_types: Collection[str]) -> Thresholds:
    """Those of the coarsest scheme among a model's ops."""
    used = [TRAITS[scheme] for op_type, scheme in SCHEME_OF.items() if op_type in op_types]
    return min(used, key=lambda traits: traits.bits).poor if used else Thresholds()
