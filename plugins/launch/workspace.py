"""Where the launches of one layer keep what they pass to each other."""

from dataclasses import dataclass

from mixq_onnx.plugins.launch.arguments import Matrix
from mixq_onnx.plugins.launch.description import Pointers
from mixq_onnx.plugins.launch.expressions import Value, minimum, round_up, where
from mixq_onnx.plugins.launch.layer import LayerSpec

SPAN = 128
"""The columns within which fragments.cuh changes the order of K."""
MOST_SPLIT, SIGNAL_BYTES = 16, 128
"""The most blocks that work for each tile where K is split, and the bytes that each hands over besides its sums."""
_MOST_SPLIT_BYTES = 144 * (4 * 128 * 256 + SIGNAL_BYTES)  # the largest tile for every SM
_LEAST_SPLIT_COLUMNS = 2048


def pitch(spec: LayerSpec) -> int:
    """Values in a row of codes or of copied weights. Rows that start on a cache line load faster."""
    return round_up(spec.k, SPAN)


def kept_pitch(spec: LayerSpec) -> int:
    return round_up(spec.outliers + spec.spare_slots, 8)


def may_split(spec: LayerSpec) -> bool:
    """Return whether the portable product may split K among its blocks. A short one wouldn't repay joining them."""
    return spec.k >= _LEAST_SPLIT_COLUMNS and not spec.is_stack


def split_bytes(spec: LayerSpec, m: Value) -> Value:
    """Return the room for the sums that blocks hand over where they split K. It is enough for four parts of y."""
    return minimum(round_up(m, 256) * (17 * round_up(spec.n, 256)), _MOST_SPLIT_BYTES)


def parts(spec: LayerSpec, m: Value) -> dict[str, Value]:
    """Return the bytes of each part. A few tokens need only room for the prologue's result."""
    row, kept = pitch(spec) * spec.code_bytes, kept_pitch(spec) * spec.item_bytes
    operands: dict[str, Value] = {"codes": m * row, "row_scale": 4 * m, "kept": m * kept}
    if may_split(spec):
        operands["parts"] = split_bytes(spec, m)
    if spec.copies_weights:
        operands["weight_copy"] = spec.stored_rows * row
    if spec.copies_outliers:
        operands["outlier_copy"] = spec.stored_rows * kept
    if spec.spare_slots:
        operands |= {"peaks": 4 * spec.k, "gain": spec.k * spec.item_bytes, "found": 4 * spec.spare_slots}
    many = m > spec.weight_only_rows
    scratch = where(many, 0, m * spec.k * spec.item_bytes) if spec.fusion.changes_input else 0
    return {"scratch": scratch} | {name: where(many, size) for name, size in operands.items()}


@dataclass(frozen=True)
class Operands:
    """What the product reads, once the tokens are prepared."""

    codes: Matrix
    levels: Matrix
    kept: Matrix
    outlier_weight: Matrix

    @classmethod
    def of(cls, spec: LayerSpec, m: Value, at: Pointers, in_registers: bool = False) -> "Operands":
        width, step = spec.k * spec.code_bytes, pitch(spec) * spec.code_bytes
        kept, kept_step = spec.kept_bytes, kept_pitch(spec) * spec.item_bytes
        stored = Matrix(at["weight"], spec.stored_rows, spec.row_bytes, spec.row_bytes)
        copy = Matrix(at.get("weight_copy", 0), spec.stored_rows, width, step)
        return cls(
            Matrix(at["codes"], m, step if in_registers else width, step),
            copy if spec.copies_weights else stored,
            Matrix(at["kept"], m, kept, kept_step),
            Matrix(at["outlier_copy" if spec.copies_outliers else "outlier_weight"], spec.stored_rows, kept, kept_step),
        )
