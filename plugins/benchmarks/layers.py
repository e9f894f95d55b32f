"""Large layers whose right answer is cheap to know.

Channels and tokens are drawn at random from small pools. So the NumPy reference of the pools gives every element of
the result, and an element in the wrong place is still found.
"""

from dataclasses import replace

import numpy as np
import torch

from mixq_onnx.errors import MixQError
from mixq_onnx.ops import Linear, Packed
from mixq_onnx.plugins.benchmarks.timing import copies_for, microseconds
from mixq_onnx.plugins.cases import PER_CHANNEL
from mixq_onnx.plugins.kernels.workspace import workspace_bytes
from mixq_onnx.plugins.layer import LayerSpec
from mixq_onnx.plugins.linear_node import LinearNode
from mixq_onnx.plugins.node import Tactic
from mixq_onnx.plugins.program import Program

POOL = 512
_TOLERANCE = 0.02  # of a row's largest value


def on_gpu(array: np.ndarray) -> torch.Tensor:
    """In any of the types that a layer stores."""
    dtype = getattr(torch, array.dtype.name)
    return torch.from_numpy(np.array(array).reshape(-1).view(np.uint8)).cuda().view(dtype).reshape(array.shape)


def drawn(pool: int, count: int) -> torch.Tensor:
    """Each of the pool at least once, where `count` allows."""
    return (torch.randperm(count, generator=torch.Generator().manual_seed(count)) % pool).cuda()


def launch(program: Program, tensors: dict[str, torch.Tensor], workspace: torch.Tensor) -> None:
    op = program.node.op
    addresses = tuple(tensors[name].data_ptr() for name in (*op.inputs, *op.outputs))
    program.run(len(tensors["x"]), addresses, workspace.data_ptr(), torch.cuda.current_stream().cuda_stream)


def workspace_for(spec: LayerSpec, m: int) -> torch.Tensor:
    return torch.full((workspace_bytes(spec, m),), 0xFF, dtype=torch.uint8, device="cuda")


class RotatedLayer:
    """Enough copies of a layer with `n` of the pool's channels that no weight is read from L2."""

    def __init__(self, op: Linear, pool: Packed, n: int) -> None:
        self._op, self._pool, self.spec = op, pool, replace(LayerSpec.of(op, pool), n=n)
        self._channels = drawn(len(pool.arrays["scale"]), n)
        stored = {name: on_gpu(array) for name, array in pool.arrays.items()}
        stored |= {name: stored[name][self._channels] for name in PER_CHANNEL if name in stored}
        self._copies = [{name: t.clone() for name, t in stored.items()} for _ in range(copies_for(n * self.spec.k))]

    def problem(self, tokens: np.ndarray, m: int) -> tuple[torch.Tensor, torch.Tensor]:
        """An x of `m` of these tokens, and its y."""
        tokens = tokens[:m]
        rows = drawn(len(tokens), m)
        expected = self._op.reference(tokens, self._pool, weight_only=m <= self.spec.weight_only_rows)
        return on_gpu(tokens)[rows], on_gpu(expected.astype(np.float32))[:, self._channels][rows]

    def microseconds(self, x: torch.Tensor, expected: torch.Tensor, tactic: Tactic | None = None) -> float:
        """Fails unless the timed launches gave `expected`."""
        program, workspace = Program.for_size(LinearNode(self.spec), len(x), tactic), workspace_for(self.spec, len(x))
        y = torch.full(expected.shape, torch.nan, dtype=x.dtype, device="cuda")
        time = microseconds(lambda i: launch(program, self._copies[i] | {"x": x, "y": y}, workspace), len(self._copies))
        check(y, expected, _TOLERANCE, f"{self.spec.op_type} at M={len(x)}, N={self.spec.n}, K={self.spec.k}")
        return time


def check(actual: torch.Tensor, expected: torch.Tensor, tolerance: float, what: str) -> None:
    error = ((actual - expected).abs_().amax(-1) / expected.abs().amax(-1).clamp_min(1e-30)).max().item()
    if not error <= tolerance:
        raise WrongResult(f"{what} gave a wrong result: an error of {error:.3g} of its row's largest value")


class WrongResult(MixQError):
    pass
