"""Large layers whose right answer is cheap to know.

Channels and tokens are drawn at random from small pools. So the NumPy reference of the pools gives every element of
the result, and an element in the wrong place is still found.
"""

from dataclasses import replace

import numpy as np
import torch

from mixq_onnx.models.benchmarks.tensors import Launcher, Tensors, check, on_gpu
from mixq_onnx.models.benchmarks.timing import copies_for, microseconds
from mixq_onnx.plugins.launch.cases import random_case
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.node import Tactic

_POOL = 251
_TOLERANCE = 0.03


def drawn(pool: int, count: int) -> torch.Tensor:
    """Each of the pool at least once, where `count` allows."""
    return (torch.randperm(count, generator=torch.Generator().manual_seed(count)) % pool).cuda()


class LayerCopies:
    """Enough copies of a random layer that no weight is read from L2."""

    def __init__(self, spec: LayerSpec) -> None:
        self._case = random_case(spec.op, min(_POOL, spec.n), spec.k, spec.outliers, spec.numpy_type, spec.group_size)
        self.spec = replace(LayerSpec.of(spec.op, self._case.packed), n=spec.n)
        self._channels, self._tokens = drawn(_POOL, spec.n), self._case.feed(_POOL)
        stored = {name: on_gpu(array) for name, array in self._case.packed.arrays.items()}
        stored |= {name: stored[name][self._channels] for name in spec.op.per_channel}
        self._copies = [{name: t.clone() for name, t in stored.items()} for _ in range(copies_for(spec.n * spec.k))]

    def problem(self, m: int) -> tuple[Tensors, torch.Tensor]:
        """The inputs for `m` tokens, and their y."""
        tokens, rows = {name: array[:m] for name, array in self._tokens.items()}, drawn(_POOL, m)
        y = self.spec.op.evaluate(tokens, self._case.packed, weight_only=m <= self.spec.weight_only_rows)["y"]
        inputs = {name: on_gpu(array)[rows] for name, array in tokens.items()}
        if "residual" in inputs:
            inputs["residual"] = inputs["residual"][:, self._channels]
        return inputs, on_gpu(y.astype(np.float32))[:, self._channels][rows]

    def microseconds(self, inputs: Tensors, expected: torch.Tensor, tactic: Tactic | None = None) -> float:
        """Fails unless the timed launches gave `expected`."""
        spec, launcher = self.spec, Launcher(LinearNode(self.spec), {**self._copies[0], **inputs}, tactic)
        time = microseconds(lambda copy: launcher.launch(self._copies[copy]), len(self._copies))
        check(
            launcher.outputs["y"], expected, _TOLERANCE, f"{spec.op_type} at M={len(expected)}, N={spec.n}, K={spec.k}"
        )
        return time
