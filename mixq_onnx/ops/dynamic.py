"""Outlier columns found at run time.

Of the columns whose largest |z| over all rows is above `threshold`, the `spare_slots` largest are not rounded. They
multiply the stored levels, since no float copy of their weights exists.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from mixq_onnx.ops.builder import Builder, Ref
from mixq_onnx.ops.packed import Packed
from mixq_onnx.ops.schema import Schema

SPARE_SLOTS = 16
DYNAMIC_SCHEMA = Schema(attributes=(("spare_slots", int), ("threshold", float)))


def with_spare_slots(packed: Packed, threshold: float, slots: int = SPARE_SLOTS) -> Packed:
    """A layer's packed weights for the dynamic form of its op. `threshold` applies after the column gain."""
    options = {"spare_slots": min(slots, len(packed.arrays["column_gain"])), "threshold": float(np.float32(threshold))}
    return replace(packed, options={**packed.options, **options})


def spare_columns(z: np.ndarray, options: Mapping[str, float]) -> np.ndarray:
    """Return the columns that are not rounded."""
    peaks = np.abs(z).reshape(-1, z.shape[-1]).max(0, initial=0)
    found = np.argsort(-peaks, kind="stable")[: int(options["spare_slots"])]
    return found[peaks[found] > options["threshold"]]


def spare_nodes(b: Builder, z: str, levels: str) -> tuple[str, str]:
    """Add the nodes that find those columns. Return z without them, and their product with the levels [K,N]."""
    rows = b("Pad", b("Abs", b("Flatten", z, axis=-1)), [1, 0, 0, 0])  # a row of zeros, in case there is no other
    peaks = b.reduce("ReduceMax", rows, 0, keepdims=False)
    largest, found = b.several(2, "TopK", peaks, b("Unsqueeze", b("Constant", value_int=Ref("spare_slots", int)), [0]))
    taken = b.fp32(b("Greater", largest, b("Constant", value_float=Ref("threshold", float))))
    ones = b("Expand", 1.0, b("Shape", "column_gain"))
    rest = b("Mul", z, b("ScatterElements", ones, found, b("Sub", 1.0, taken)))
    return rest, b("MatMul", b("Mul", b("Gather", z, found, axis=-1), taken), b.fp32(b("Gather", levels, found)))
