"""Launches of prepare.cu and detect.cu."""

import struct

from mixq_onnx.ops import prologues
from mixq_onnx.plugins.launch.compiler import Source
from mixq_onnx.plugins.launch.description import Launch, Pointers, ceil_div, round_up
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.workspace import kept_pitch, pitch

_PROLOGUES = {
    getattr(prologues, name): name for name in ("PLAIN", "RMS_NORM", "LAYER_NORM", "GELU", "GELU_TANH", "SWIGLU")
}


def prepare(spec: LayerSpec, m: int, at: Pointers, chunks: int, *, operands: bool = True) -> Launch:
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
    at = {"gain": at["column_gain"], "addend": at["x"] + spec.k * spec.item_bytes, **at}
    names = "x addend gamma beta sum transformed gain column_gain outlier_index found codes row_scale kept"
    names += " weight groups outlier_weight weight_copy outlier_copy"
    teams = m + (spec.n if weights else outliers * ceil_div(spec.n * kept_pitch(spec), 8 * threads))
    sizes = m, spec.n, teams, spec.k, spec.k * width, pitch(spec), spec.outliers, kept_pitch(spec), spec.group_shift
    params = struct.pack("18Q9if", *(at.get(name, 0) for name in names.split()), *sizes, spec.epsilon)
    grid = ceil_div(teams, per_block), 1
    return Launch(source=source, entry="prepare", grid=grid, threads=threads * per_block, params=params)


def detect(spec: LayerSpec, m: int, at: Pointers) -> list[Launch]:
    if not spec.spare_slots:
        return []
    source = Source.of("detect.cu", spec.defines, ALIGNED=spec.aligned)
    addresses = (at[name] for name in ("x", "column_gain", "peaks", "gain", "found"))
    params = struct.pack("5Q3if", *addresses, m, spec.k, spec.spare_slots, spec.threshold)
    grid = ceil_div(spec.k, 256), min(ceil_div(m, 32), 128)
    return [
        Launch(source=source, entry="measure", grid=grid, threads=256, params=params, zeroed=(at["peaks"], spec.k)),
        Launch(source=source, entry="choose", grid=(1, 1), threads=1024, params=params),
    ]
