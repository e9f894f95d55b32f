"""Random layers and inputs, for tests, benchmarks and the tuner alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from mixq_onnx.ops import Linear, Packed
from mixq_onnx.ops.dynamic import with_spare_slots
from mixq_onnx.ops.fusion import UNFUSED, Fusion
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
        return x[..., int(self.packed.options.get("lead_width", 0)) :].astype(self.packed.dtype)

    def feed(self, *rows: int, unseen: int = 0) -> dict[str, np.ndarray]:
        """Every input that isn't stored. The first of two axes of rows counts sequences, and otherwise there is one."""
        random, (n, k), options = np.random.default_rng(2), self.weight.shape, self.packed.options
        widths = {"addend": k, "residual": n, "lead": int(options.get("lead_width", 0))}
        shapes = {name: (*rows, width) for name, width in widths.items() if name in self.op.inputs}
        for vectors in self.op.fusion.vectors:
            shapes[vectors.name] = (rows[0] if len(rows) == 2 else 1, int(options[vectors.width]))
        others = {name: random.standard_normal(shape).astype(self.packed.dtype) for name, shape in shapes.items()}
        others |= head_inputs(self.op, options, rows, self.packed.dtype)
        return {"x": self.inputs(*rows, unseen=unseen), **others}

    def tolerance(self, weight_only: bool) -> float:
        """Return the largest of the `row_errors` that the kernels' rounding explains."""
        op, dtype = self.op, self.packed.dtype
        tolerance = {"float16": 2e-3, "bfloat16": 1.2e-2, "float32": 2e-3}[dtype.name]
        if op.rows and not weight_only:
            inexact = op.fusion != UNFUSED or op.rotated  # The last bit of z can move a code to its neighbour.
            tolerance += {"int8": 4e-3 * inexact, "e4m3": 4e-3 + 2e-2 * inexact}[op.rows.name]
            tolerance += 2e-3 * (op.rotated and dtype == np.float16)  # It is rounded at each step.
        return tolerance * (2 if op.normed else 1)  # A norm enlarges the errors of the smaller heads.


def head_inputs(
    op: Linear, options: Mapping[str, float], rows: Sequence[int], dtype: np.dtype
) -> dict[str, np.ndarray]:
    """Return any tables of RoPE, which all sequences share unless the op is counted, and any gamma of the heads."""
    if not op.heads:
        return {}
    random, size = np.random.default_rng(3), int(options["rotary_size"])
    angles = random.uniform(0, 2 * np.pi, (*rows, size) if op.counted else (1, rows[-1], size))
    gamma = random.uniform(0.5, 1.5, (int(options["heads"] + options["kv_heads"]), int(options["head_size"])))
    arrays = {"head_gamma": gamma, "cos": np.cos(angles), "sin": np.sin(angles)}
    return {name: array.astype(dtype) for name, array in arrays.items() if name in op.inputs}


def row_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return each row's largest error over its largest value. It is NaN for a row that holds one."""
    return np.abs(actual.astype(expected.dtype) - expected).max(-1) / np.abs(expected).max(-1)


def fusion_options(fusion: Fusion, n: int, k: int) -> dict[str, float]:
    """Return attributes for what a layer from `k` columns to `n` has taken in, no two of which are alike."""
    options = dict.fromkeys(fusion.prologue.options, 2.0**-10) | (
        {"addend_epsilon": 0.25} if fusion.normed_addend else {}
    )
    for first, vectors in enumerate(fusion.vectors, 1):
        options |= vectors.side_by_side({"K": k, "N": n}[vectors.length], 8 * first)
    return options | ({"lead_width": 8 + k // 40 * 8} if fusion.lead else {})


def random_case(
    op: Linear, n: int, k: int, outliers: int, dtype: DTypeLike = np.float16, group_size: int = DEFAULT_GROUP_SIZE
) -> Case:
    random = np.random.default_rng(0)
    weight, bias = random.standard_normal((n, k), np.float32) * 0.02, random.standard_normal(n, np.float32) * 0.1
    columns = np.sort(random.permutation(k)[:outliers])
    gain, options = random.uniform(0.7, 1, k), {"group_size": group_size} if op.grid.grouped else {}
    packed = op.pack(weight, bias, columns, np.dtype(dtype), gain=gain, grid_options=options)
    arrays = {name: random.uniform(0.5, 1.5, k).astype(dtype) for name in op.stored if name not in packed.arrays}
    packed = Packed({**packed.arrays, **arrays}, {**packed.options, **fusion_options(op.fusion, n, k)})
    return Case(op, with_spare_slots(packed, THRESHOLD) if op.dynamic else packed, weight, bias)
