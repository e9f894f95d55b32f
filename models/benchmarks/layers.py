"""A layer that is timed, and then checked against its reference."""

from dataclasses import replace

import torch

from mixq_onnx.models.benchmarks.tensors import Launcher, Tensors, check, on_gpu
from mixq_onnx.models.benchmarks.timing import copies_for, microseconds
from mixq_onnx.plugins.launch.cases import THRESHOLD
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.node import Tactic
from mixq_onnx.plugins.launch.pools import PooledLayer

_TOLERANCE = 0.03


class LayerCopies:
    """Enough copies of a random layer that no weight is read from L2."""

    def __init__(self, spec: LayerSpec, portable: bool = False) -> None:
        self._portable = portable
        self.spec = replace(spec, threshold=THRESHOLD) if spec.spare_slots else spec
        self._pooled = PooledLayer(self.spec)
        stored = {name: on_gpu(array) for name, array in self._pooled.stored.items()}
        self._copies = [{name: t.clone() for name, t in stored.items()} for _ in range(copies_for(spec.n * spec.k))]

    def problem(self, m: int) -> tuple[Tensors, torch.Tensor]:
        """Return the inputs for `m` tokens, and their y."""
        problem = self._pooled.problem(m)
        draws = on_gpu(problem.draws)
        inputs = {name: on_gpu(pool)[draws] for name, pool in problem.inputs.items()}
        return inputs, on_gpu(problem.outputs["y"])[draws]

    def microseconds(self, inputs: Tensors, expected: torch.Tensor, tactic: Tactic | None = None) -> float:
        """Fails unless the timed launches gave `expected`."""
        spec, launcher = (
            self.spec,
            Launcher(LinearNode(self.spec), {**self._copies[0], **inputs}, tactic, self._portable),
        )
        time = microseconds(lambda copy: launcher.launch(self._copies[copy]), len(self._copies))
        check(
            launcher.outputs["y"], expected, _TOLERANCE, f"{spec.op_type} at M={len(expected)}, N={spec.n}, K={spec.k}"
        )
        return time
