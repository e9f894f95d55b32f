"""Outlier columns found at run time.

Of the columns whose largest |z| over all rows is above `threshold`, the `spare_slots` largest are not rounded. They
multiply the stored levels, since no float copy of their weights exists.
"""

from dataclasses import replace

import numpy as np

from mixq_onnx.ops.builder import Builder, Ref
from mixq_onnx.ops.linear import Linear, Packed
from mixq_onnx.ops.schema import Schema

SPARE_SLOTS = 16


def with_spare_slots(packed: Packed, threshold: float, slots: int = SPARE_SLOTS) -> Packed:
    """A layer's packed weights for the dynamic form of its op. `threshold` applies after the column gain."""
    options = {"spare_slots": min(slots, len(packed.arrays["column_gain"])), "threshold": float(np.float32(threshold))}
    return replace(packed, options={**packed.options, **options})


class DynamicLinear(Linear):
    def _uncounted_schema(self) -> Schema:
        return super()._uncounted_schema() + Schema(attributes=(("spare_slots", int), ("threshold", float)))

    @property
    def min_opset(self) -> int:
        return max(super().min_opset, 13)

    def _product(self, z: np.ndarray, levels: np.ndarray, packed: Packed) -> np.ndarray:
        peaks = np.abs(z).reshape(-1, z.shape[-1]).max(0, initial=0)
        found = np.argsort(-peaks, kind="stable")[: int(packed.options["spare_slots"])]
        found = found[peaks[found] > packed.options["threshold"]]
        rest = z.copy()
        rest[..., found] = 0
        return super()._product(rest, levels, packed) + z[..., found] @ levels[:, found].T

    def _product_body(self, b: Builder, z: str, levels: str) -> str:
        rows = b("Pad", b("Abs", b("Flatten", z, axis=-1)), [1, 0, 0, 0])  # a row of zeros, in case there is no other
        peaks = b.reduce("ReduceMax", rows, 0, keepdims=False)
        largest, found = b.several(
            2, "TopK", peaks, b("Unsqueeze", b("Constant", value_int=Ref("spare_slots", int)), [0])
        )
        taken = b.fp32(b("Greater", largest, b("Constant", value_float=Ref("threshold", float))))
        ones = b("Expand", 1.0, b("Shape", "column_gain"))
        rest = b("Mul", z, b("ScatterElements", ones, found, b("Sub", 1.0, taken)))
        spared = b("MatMul", b("Mul", b("Gather", z, found, axis=-1), taken), b.fp32(b("Gather", levels, found)))
        return b("Add", super()._product_body(b, rest, levels), spared)
