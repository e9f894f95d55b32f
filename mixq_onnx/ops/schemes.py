"""The schemes that users can choose. Each pairs a weight format with a way to round activations."""

from typing import NamedTuple

from mixq_onnx.ops.activations import E4M3_ROWS, INT8_ROWS, Rows
from mixq_onnx.ops.int4 import Int4Grid
from mixq_onnx.ops.weights import Fp8Grid, Grid, Int8Grid


class Scheme(NamedTuple):
    grid: type[Grid]
    rows: Rows | None
    """It is None where activations stay float. Otherwise its codes have the type of the grid's levels."""


SCHEMES = {
    "w8a8": Scheme(Int8Grid, INT8_ROWS),
    "w8a16": Scheme(Int8Grid, None),
    "fp8": Scheme(Fp8Grid, E4M3_ROWS),
    "w4a16": Scheme(Int4Grid, None),
    "w4a8": Scheme(Int4Grid, INT8_ROWS),
}
