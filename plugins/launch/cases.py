"""Random layers and inputs, for tests, benchmarks and the tuner alike."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from mixq_onnx.ops import Linear, Packed
from mixq_onnx.ops.dynamic import with_spare_slots
from mixq_onnx.ops.fusion import UNFUSED
from mixq_onnx.ops.weights import DEFAULT_GROUP_SIZE

THRESHOLD = 6.0
"""That of outliers found at run time, which normal values stay below."""


@dataclass(frozen=True)
class Case:
    op: Linear
    packed: Packed
    weight: np.ndarray  # [N,K], before quantizing
    bias: np.ndarray

    def inputs(self, *rows: int, unseen: int = 0, seed: int = 1) -> np.ndarray:
        """Normal values, 20 times larger in the outlier columns and 100 times in `unseen` other ones."""
        random, k = np.random.default_rng(seed), self.weight.shape[1]
        x = random.standard_normal((*rows, k * self.op.fusion.prologue.width), np.float32)
        x[..., self.packed.arrays["outlier_index"]] *= 20
        others = np.flatnonzero(self.packed.arrays["column_gain"])
        x[..., random.permutation(others)[:unseen]] *= 100
        return x.astype(self.packed.dtype)

    def feed(self, *rows: int, unseen: int = 0) -> dict[str, np.ndarray]:
        """Every input that isn't stored."""
        random, (n, k) = np.random.default_rng(2), self.weight.shape
        widths = {name: width for name, width in (("addend", k), ("residual", n)) if name in self.op.inputs}
        others = {name: random.standard_normal((*rows, w)).astype(self.packed.dtype) for name, w in widths.items()}
        return {"x": self.inputs(*rows, unseen=unseen), **others}

    def tolerance(self, weight_only: bool) -> float:
        """Return the largest of the `row_errors` that the kernels' rounding explains."""
        op, dtype = self.op, self.packed.dtype
        tolerance = {"float16": 2e-3, "bfloat16": 1.2e-2, "float32": 2e-3}[dtype.name]
        if op.rows and not weight_only:
            inexact = op.fusion != UNFUSED or op.rotated  # The last bit of z can move a code to its neighbour.
            tolerance += {"int8": 4e-3 * inexact, "e4m3": 4e-3 + 2e-2 * inexact}[op.rows.name]
            tolerance += 2e-3 * (op.rotated and dtype == np.float16)  # It is rounded at each step.
        return tolerance


def row_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return each row's largest error over its largest value. It is NaN for a row that holds one."""
    return np.abs(actual.astype(expected.dtype) - expected).max(-1) / np.abs(expected).max(-1)


def random_case(
    op: Linear, n: int, k: int, outliers: int, dtype: DTypeLike = np.float16, group_size: int = DEFAULT_GROUP_SIZE
) -> Case:
    random = np.random.default_rng(0)
    weight, bias = random.standard_normal((n, k), np.float32) * 0.02, random.standard_normal(n, np.float32) * 0.1
    columns = np.sort(random.permutation(k)[:outliers])
    gain, options = random.uniform(0.7, 1, k), {"group_size": group_size} if op.grid.grouped else {}
    packed = op.pack(weight, bias, columns, np.dtype(dtype), gain=gain, grid_options=options)
    prologue = op.fusion.prologue
    arrays = {name: random.uniform(0.5, 1.5, k).astype(dtype) for name in prologue.stored}
    packed = Packed({**packed.arrays, **arrays}, {**packed.options, **dict.fromkeys(prologue.options, 2.0**-10)})
    return Case(op, with_spare_slots(packed, THRESHOLD) if op.dynamic else packed, weight, bias)
