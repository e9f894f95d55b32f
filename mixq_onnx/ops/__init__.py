"""The MixQ ops. Each is defined once: what it stores, its NumPy reference and its ONNX function."""

from dataclasses import replace

from mixq_onnx.ops.activations import E4M3_ROWS, INT8_ROWS
from mixq_onnx.ops.builder import DOMAIN
from mixq_onnx.ops.dynamic import DynamicLinear
from mixq_onnx.ops.fused import FUSIONS, FusedLinear, Fusion
from mixq_onnx.ops.int4 import Int4Grid
from mixq_onnx.ops.linear import Linear, Packed
from mixq_onnx.ops.schema import FORMAT_VERSION, NAMESPACE
from mixq_onnx.ops.weights import Fp8Grid, Int8Grid

SCHEMES: dict[str, Linear] = {
    "w8a8": Linear("MixQLinearW8A8", Int8Grid, INT8_ROWS),
    "w8a16": Linear("MixQLinearW8A16", Int8Grid, None),
    "fp8": Linear("MixQLinearFP8", Fp8Grid, E4M3_ROWS),
    "w4a16": Linear("MixQLinearW4A16", Int4Grid, None),
    "w4a8": Linear("MixQLinearW4A8", Int4Grid, INT8_ROWS),
}
DYNAMIC: dict[str, Linear] = {
    scheme: DynamicLinear(f"{op.name}Dynamic", op.grid, op.rows) for scheme, op in SCHEMES.items() if op.rows
}
"""The schemes that quantize activations, with spare slots for outliers found at run time."""

FUSED: dict[tuple[str, Fusion], FusedLinear] = {
    (scheme, fusion): FusedLinear(f"{op.name}_{fusion.name}", op.grid, op.rows, fusion)
    for scheme, op in SCHEMES.items()
    for fusion in FUSIONS
}
"""The schemes together with neighbours from the graph."""

ROTATED: dict[Linear, Linear] = {
    op: replace(op, name=f"{SCHEMES[scheme].name}Rotated{op.name.removeprefix(SCHEMES[scheme].name)}", rotated=True)
    for scheme, op in (*SCHEMES.items(), *((scheme, op) for (scheme, _), op in FUSED.items()))
}
"""The rotated form of each plain and each fused op."""


def rotated_if(rotated: bool, op: Linear) -> Linear:
    """Return the rotated form of an op, or the op itself."""
    return ROTATED[op] if rotated else op


COUNTED: dict[Linear, Linear] = {
    op: replace(op, name=f"{op.name}Counted", counted=True) for ops in (SCHEMES, FUSED, ROTATED) for op in ops.values()
}
"""The counted form of each op but the dynamic ones, which look at all rows together."""

OPS: dict[str, Linear] = {op.name: op for ops in (SCHEMES, DYNAMIC, FUSED, ROTATED, COUNTED) for op in ops.values()}
"""By op type."""

__all__ = ["DOMAIN", "DYNAMIC", "FORMAT_VERSION", "FUSED", "NAMESPACE", "OPS", "ROTATED", "SCHEMES", "Linear", "Packed"]
