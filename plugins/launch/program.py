"""One node's launches, over raw pointers. This is all that a plugin's `enqueue` runs, and it knows no TensorRT."""

from collections.abc import Hashable, Mapping
from functools import lru_cache

from mixq_onnx.errors import MixQError
from mixq_onnx.plugins.launch import binding
from mixq_onnx.plugins.launch.compiler import architecture_for, check_support
from mixq_onnx.plugins.launch.driver import Gpu, current_gpu
from mixq_onnx.plugins.launch.node import Node, Tactic, Tactics

_REMEMBERED_CALLS = 256


def default_tactic(node: Node, rows: int, gpu: Gpu) -> Tactics:
    bound = node.bounds(rows)[-1]
    return {bound: node.candidates(bound, architecture_for(gpu.capability), gpu.multiprocessors)[0]}


class Program:
    """Making one loads its kernels on the current GPU. Running it never allocates, compiles or waits."""

    def __init__(self, node: Node, tactics: Tactics, cubins: Mapping[str, bytes] | None = None) -> None:
        self.node, self._tactics, self._gpu = node, tactics, current_gpu()
        check_support(self._gpu.capability, node.needs_fp8)
        binding.load(node.every_launch(tactics), self._gpu, cubins)
        self._calls = lru_cache(_REMEMBERED_CALLS)(self._bind)

    @classmethod
    def for_size(cls, node: Node, size: Hashable, tactic: Tactic | None = None) -> "Program":
        """For this size alone, with the default tactic unless one is given."""
        default = default_tactic(node, node.rows(size), current_gpu())
        return cls(node, dict.fromkeys(default, tactic) if tactic else default)

    def run(self, size: Hashable, addresses: tuple[int, ...], workspace: int, stream: int) -> None:
        """`addresses` are those of the op's inputs, then its outputs. The workspace may hold anything."""
        for call in self._calls(size, addresses, workspace, stream):
            if status := call()[0]:
                raise MixQError(f"a launch of {self.node.op.name} failed: {status.name}")

    def _bind(self, size: Hashable, addresses: tuple[int, ...], workspace: int, stream: int) -> list[binding.Call]:
        node, rows = self.node, self.node.rows(size)
        if not rows:
            return []
        at = dict(zip((*node.op.inputs, *node.op.outputs), addresses, strict=True))
        if odd := [name for name, address in at.items() if address % 16]:
            raise MixQError(f"the {odd[0]} of {node.op.name} doesn't start at a multiple of 16 bytes")
        tactic = self._tactics[min((bound for bound in self._tactics if bound >= rows), default=max(self._tactics))]
        launches = tactic.launches(node.spec, size, at | node.laid_out(size, workspace), self._gpu.multiprocessors)
        return binding.bind(launches, self._gpu, stream)
