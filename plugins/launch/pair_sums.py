"""The weighted sum of a mixture, as a member of a product's argument or as a launch of sum_pairs.cu."""

from mixq_onnx.plugins.launch.arguments import Argument, Field, Kind, fields, nested
from mixq_onnx.plugins.launch.description import Launch, Pointers
from mixq_onnx.plugins.launch.experts_spec import ExpertsSpec
from mixq_onnx.plugins.launch.expressions import Value, ceil_div
from mixq_onnx.plugins.launch.source import Source

FEWEST_CHANNELS = 16
"""Those of a block that takes part in the sum. Each token has a counter for each such block."""
_THREADS = 128


def sum_fields(at: Pointers) -> list[Field]:
    """Return the member `sums` of a kernel's argument. The mixture's own y is at "total"."""
    inputs = {name: at[name] for name in ("results", "shares", "sorted_row")}
    return nested("sums", fields(Kind.POINTER, **inputs, y=at["total"], finished=at["finished"]))


def sum_launch(spec: ExpertsSpec, m: Value, at: Pointers) -> Launch:
    sizes = {"WIDTH": spec.hidden, "TOP_K": spec.top_k, "THREADS": _THREADS}
    return Launch(
        kernel=Source.of("sum_pairs.cu", sizes, DTYPE=spec.type_name),
        entry="sum",
        grid=(m, ceil_div(spec.hidden, 8 * _THREADS)),
        threads=_THREADS,
        argument=Argument("Params", sum_fields(at)),
    )
