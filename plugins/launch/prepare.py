"""Launches of prepare.cu and detect.cu."""

from mixq_onnx.ops import prologues
from mixq_onnx.plugins.launch.arguments import Argument, Kind, fields
from mixq_onnx.plugins.launch.compiler import Source
from mixq_onnx.plugins.launch.description import Launch, Pointers
from mixq_onnx.plugins.launch.expressions import Value, ceil_div, minimum, round_up
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.workspace import kept_pitch, pitch

_PROLOGUES = {
    getattr(prologues, name): name for name in ("PLAIN", "RMS_NORM", "LAYER_NORM", "GELU", "GELU_TANH", "SWIGLU")
}


def prepare(spec: LayerSpec, m: Value, at: Pointers, chunks: int, *, operands: bool = True) -> Launch:
    """A thread holds about `chunks` times 8 values. Without `operands`, only the prologue's result is written."""
    fusion, width = spec.fusion, spec.fusion.prologue.width
    threads = min(round_up(ceil_div(spec.k, 8 * chunks), 32), 1024)
    per_block = 4 if threads == 32 else 1
    weights, outliers = operands and spec.copies_weights, operands and spec.copies_outliers
    source = Source.of(
        "prepare.cu",
        spec.defines,
        PROLOGUE=_PROLOGUES[fusion.prologue],
        ADD=fusion.addend,
        OPERANDS=operands,
        COPY_WEIGHTS=weights,
        COPY_OUTLIERS=outliers,
        SPARE=spec.spare_slots,
        ALIGNED=spec.aligned,
        THREADS=threads,
        TEAMS=per_block,
        CHUNKS=ceil_div(spec.k, 8 * threads),
    )
    at = {
        "gain": at["column_gain"],  # unless `detect` has made another in the workspace
        "stored_gain": at["column_gain"],
        "second": at.get("addend", at["x"] + spec.k * spec.item_bytes),
        "index": at["outlier_index"],
        **at,
    }
    names = "x second gamma beta sum transformed gain stored_gain index found codes row_scale kept"
    names += " weight groups outlier_weight weight_copy outlier_copy"
    teams = m + (spec.n if weights else ceil_div(spec.n * kept_pitch(spec), 8 * threads) if outliers else 0)
    argument = Argument(
        "Params",
        fields(Kind.POINTER, **{name: at.get(name, 0) for name in names.split()}),
        fields(Kind.INT, m=m, n=spec.n, teams=teams, k=spec.k, x_pitch=spec.k * width, pitch=pitch(spec)),
        fields(Kind.INT, outliers=spec.outliers, kept_pitch=kept_pitch(spec), group_shift=spec.group_shift),
        fields(Kind.FLOAT, epsilon=spec.epsilon),
    )
    grid = ceil_div(teams, per_block), 1
    return Launch(kernel=source, entry="prepare", grid=grid, threads=threads * per_block, argument=argument)


def detect(spec: LayerSpec, m: Value, at: Pointers) -> list[Launch]:
    if not spec.spare_slots:
        return []
    source = Source.of("detect.cu", spec.defines, ALIGNED=spec.aligned)
    argument = Argument(
        "Params",
        fields(Kind.POINTER, x=at["x"], stored_gain=at["column_gain"]),
        fields(Kind.POINTER, peaks=at["peaks"], gain=at["gain"], found=at["found"]),
        fields(Kind.INT, m=m, k=spec.k, slots=spec.spare_slots),
        fields(Kind.FLOAT, threshold=spec.threshold),
    )
    grid = ceil_div(spec.k, 256), minimum(ceil_div(m, 32), 128)
    return [
        Launch(kernel=source, entry="measure", grid=grid, threads=256, argument=argument, zeroed=(at["peaks"], spec.k)),
        Launch(kernel=source, entry="choose", grid=(1, 1), threads=1024, argument=argument),
    ]
