"""Where the launches of one layer keep what they pass to each other."""

from dataclasses import dataclass

from mixq_onnx.ops.prologues import PLAIN
from mixq_onnx.plugins.launch.description import Matrix, Pointers, round_up
from mixq_onnx.plugins.launch.layer import LayerSpec


def pitch(spec: LayerSpec) -> int:
    """Values in a row of codes or of copied weights. Rows that start on a cache line load faster."""
    return round_up(spec.k, 128)


def kept_pitch(spec: LayerSpec) -> int:
    return round_up(spec.outliers + spec.spare_slots, 8)


def parts(spec: LayerSpec, m: int) -> dict[str, int]:
    if m <= spec.weight_only_rows:
        return {"scratch": m * spec.k * spec.item_bytes if spec.fusion.prologue is not PLAIN else 0}
    row, kept = pitch(spec) * spec.code_bytes, kept_pitch(spec) * spec.item_bytes
    parts = {"codes": m * row, "row_scale": 4 * m, "kept": m * kept}
    parts |= {"weight_copy": spec.n * row * spec.copies_weights, "outlier_copy": spec.n * kept * spec.copies_outliers}
    if spec.spare_slots:
        parts |= {"peaks": 4 * spec.k, "gain": spec.k * spec.item_bytes, "found": 4 * spec.spare_slots}
    return parts


@dataclass(frozen=True)
class Operands:
    """What the product reads, once the tokens are prepared."""

    codes: Matrix
    levels: Matrix
    kept: Matrix
    outlier_weight: Matrix

    @classmethod
    def of(cls, spec: LayerSpec, m: int, at: Pointers) -> "Operands":
        width, step = spec.k * spec.code_bytes, pitch(spec) * spec.code_bytes
        kept, kept_step = (spec.outliers + spec.spare_slots) * spec.item_bytes, kept_pitch(spec) * spec.item_bytes
        levels, levels_step = (at["weight_copy"], step) if spec.copies_weights else (at["weight"], width)
        return cls(
            Matrix(at["codes"], m, width, step),
            Matrix(levels, spec.n, width, levels_step),
            Matrix(at["kept"], m, kept, kept_step),
            Matrix(at["outlier_copy" if spec.copies_outliers else "outlier_weight"], spec.n, kept, kept_step),
        )
