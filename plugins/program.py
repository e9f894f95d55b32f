"""One node's launches, over raw pointers. This is all that a plugin's `enqueue` runs, and it knows no TensorRT."""

from collections.abc import Mapping
from functools import lru_cache

from mixq_onnx.errors import MixQError
from mixq_onnx.plugins import binding
from mixq_onnx.plugins.compiler import architecture_for, check_support
from mixq_onnx.plugins.driver import current_gpu
from mixq_onnx.plugins.kernels.workspace import laid_out
from mixq_onnx.plugins.launch import Launch
from mixq_onnx.plugins.layer import LayerSpec
from mixq_onnx.plugins.tactics import Tactic, Tactics, bounds_for, candidates

_MOST_ROWS = 2**31 - 2**24  # a grid's size and a tile's coordinates are 32-bit
_REMEMBERED_CALLS = 256


def every_launch(spec: LayerSpec, tactics: Tactics) -> list[Launch]:
    """With no addresses, to learn which kernels are needed."""
    nowhere = dict.fromkeys((*spec.op.inputs, *spec.op.outputs), 0)
    return [
        launch
        for m, tactic in tactics.items()
        for launch in tactic.launches(spec, m, nowhere | laid_out(spec, m, 0), multiprocessors=4)
    ]


class Program:
    """Making one loads its kernels on the current GPU. Running it never allocates, compiles or waits."""

    def __init__(self, spec: LayerSpec, tactics: Tactics, cubins: Mapping[str, bytes] | None = None) -> None:
        self.spec, self._tactics, self._gpu = spec, tactics, current_gpu()
        check_support(spec.op.grid.name, self._gpu.capability)
        binding.load(every_launch(spec, tactics), self._gpu, cubins)
        self._calls = lru_cache(_REMEMBERED_CALLS)(self._bind)

    @classmethod
    def for_rows(cls, spec: LayerSpec, m: int, tactic: Tactic | None = None) -> "Program":
        """For this M alone, with the default tactic unless one is given."""
        gpu, bound = current_gpu(), bounds_for(m)[-1]
        tactic = tactic or candidates(spec, bound, architecture_for(gpu.capability), gpu.multiprocessors)[0]
        return cls(spec, {bound: tactic})

    def run(self, m: int, addresses: tuple[int, ...], workspace: int, stream: int) -> None:
        """`addresses` are those of the op's inputs, then its outputs. The workspace may hold anything."""
        for call in self._calls(m, addresses, workspace, stream):
            if status := call()[0]:
                raise MixQError(f"a launch of {self.spec.op_type} failed: {status.name}")

    def _bind(self, m: int, addresses: tuple[int, ...], workspace: int, stream: int) -> list[binding.Call]:
        spec = self.spec
        if not m:
            return []
        if m > _MOST_ROWS:
            raise MixQError(f"{spec.op_type} takes up to {_MOST_ROWS:,} tokens at once, not {m:,}")
        at = dict(zip((*spec.op.inputs, *spec.op.outputs), addresses, strict=True))
        if odd := [name for name, address in at.items() if address % 16]:
            raise MixQError(f"the {odd[0]} of {spec.op_type} doesn't start at a multiple of 16 bytes")
        tactic = self._tactics[min((bound for bound in self._tactics if bound >= m), default=max(self._tactics))]
        launches = tactic.launches(spec, m, at | laid_out(spec, m, workspace), self._gpu.multiprocessors)
        return binding.bind(launches, self._gpu, stream)
