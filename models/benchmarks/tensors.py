"""Running a node on PyTorch's tensors, and checking what it gives."""

from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from mixq_onnx.plugins.launch.compiler import check_support, compile_all
from mixq_onnx.plugins.launch.driver import current_gpu
from mixq_onnx.plugins.launch.node import Node, Tactic
from mixq_onnx.plugins.launch.program import Program, architecture_on, default_tactic
from mixq_onnx.plugins.launch.source import Source
from mixq_onnx.support.errors import MixQError

Tensors = Mapping[str, torch.Tensor]


def on_gpu(array: np.ndarray) -> torch.Tensor:
    """In any of the types that a layer stores."""
    dtype = getattr(torch, array.dtype.name)
    content = torch.from_numpy(np.array(array).reshape(-1).view(np.uint8)).cuda()
    return content.view(dtype).reshape(array.shape) if array.size else content.new_empty(array.shape, dtype=dtype)


def compile_ahead(calls: Iterable[tuple[Node, int]], portable: bool = False) -> None:
    """On every core at once, the default kernels of these nodes for so many rows."""
    gpu, sources = current_gpu(), defaultdict[int, list[Source]](list)
    for node, rows in calls:
        check_support(gpu.capability, node.needs_fp8)
        sources[architecture_on(gpu, node, portable)] += node.sources([default_tactic(node, rows, gpu, portable)])
    for architecture, needed in sources.items():
        compile_all(needed, architecture)


class Launcher:
    """Its outputs and workspace start out as NaN."""

    def __init__(self, node: Node, inputs: Tensors, tactic: Tactic | None = None, portable: bool = False) -> None:
        shapes, first = {name: tuple(tensor.shape) for name, tensor in inputs.items()}, inputs[node.op.inputs[0]]
        self._shapes, size = shapes, node.size(shapes)
        self.outputs = {name: first.new_full(shape, torch.nan) for name, shape in node.outputs_for(shapes).items()}
        self._tensors = {name: inputs[name] for name in node.op.inputs} | self.outputs
        self._workspace = first.new_full((node.workspace_bytes(size),), 0xFF, dtype=torch.uint8)
        self._program = Program.for_rows(node, node.rows(size), tactic, portable=portable)

    def launch(self, replacing: Tensors | None = None) -> None:
        addresses = tuple(tensor.data_ptr() for tensor in {**self._tensors, **(replacing or {})}.values())
        self._program.run(self._shapes, addresses, self._workspace.data_ptr(), torch.cuda.current_stream().cuda_stream)


def check(actual: torch.Tensor, expected: torch.Tensor, tolerance: float, what: str) -> None:
    """Every element, against its row's largest value."""
    error = (
        ((actual - expected).abs_().amax(-1).float() / expected.abs().amax(-1).float().clamp_min(1e-30)).max().item()
    )
    if not error <= tolerance:
        raise MixQError(f"{what} gave a wrong result: an error of {error:.3g} of its row's largest value")
