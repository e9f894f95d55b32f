"""The GPUs that a build is for, and the tactics that each node gets on them."""

from collections.abc import Sequence
from dataclasses import dataclass

from mixq_onnx.plugins.launch.compiler import (
    HOPPER,
    MACHINE_CODE,
    NEWEST,
    OLDEST_WITH_FP8,
    PTX,
    PTX_WITH_FP8,
    architecture_for,
    check_support,
    compile_all,
)
from mixq_onnx.plugins.launch.driver import current_gpu, why_no_gpu
from mixq_onnx.plugins.launch.node import Node, Tactics
from mixq_onnx.plugins.launch.table import Choices
from mixq_onnx.plugins.launch.tuning import tuned_tactics
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.progress import Progress, silent, tracked

_TYPICAL_MULTIPROCESSORS, HOPPER_MULTIPROCESSORS = 128, 132


@dataclass(frozen=True)
class Targets:
    capabilities: tuple[int, ...] = ()
    """Those that the user names. The default is this machine's GPU."""
    tune: bool = True
    without_gpu: tuple[int, ...] = ()
    """The default where this machine has none."""

    def chosen(self, needs_fp8: bool) -> tuple[int, ...]:
        """Return the compute capabilities to build for."""
        if unknown := [capability for capability in self.capabilities if capability > NEWEST]:
            raise MixQError(f"--arch ends at {NEWEST}, so it can't name sm_{unknown[0]}; later GPUs run any build")
        capabilities = self.capabilities or (() if why_no_gpu() else (current_gpu().capability,))
        for capability in capabilities:
            check_support(capability, needs_fp8)
        return capabilities or tuple(each for each in self.without_gpu if each >= OLDEST_WITH_FP8 or not needs_fp8)

    def architectures(self, needs_fp8: bool) -> list[int]:
        """Return the architectures as a summary names them. A GPU that only PTX serves keeps its own number."""
        compiled = {capability: architecture_for(capability) for capability in self.chosen(needs_fp8)}
        return sorted({arch if arch in MACHINE_CODE else capability for capability, arch in compiled.items()})

    def compiled_for(self, needs_fp8: bool) -> list[int]:
        """Return the architectures to compile for."""
        return sorted(set(map(architecture_for, self.chosen(needs_fp8))))

    def tactics(self, node: Node, architecture: int, most_rows: int) -> Tactics:
        if why_no_gpu() or architecture_for(current_gpu().capability) != architecture:
            typical = HOPPER_MULTIPROCESSORS if architecture == HOPPER else _TYPICAL_MULTIPROCESSORS
            return node.default_tactics(architecture, typical, most_rows)
        if self.tune:
            return tuned_tactics(node, most_rows)
        return node.default_tactics(architecture, current_gpu().multiprocessors, most_rows)

    def choices(self, nodes: Sequence[Node], progress: Progress = silent) -> Choices:
        """Choose and compile for a native library, which can't compile later.

        It gets every range of rows, and PTX for the GPUs that it has no machine code for.
        """
        choices: dict[Node, dict[int, Tactics]] = {node: {} for node in nodes}
        needs_fp8 = any(node.needs_fp8 for node in nodes)
        architectures = sorted({*self.compiled_for(needs_fp8), PTX_WITH_FP8 if needs_fp8 else PTX})
        for architecture in tracked(architectures, "Compiling", len(architectures), progress):
            sources = []
            for node, tactics in choices.items():
                tactics[architecture] = self.tactics(node, architecture, node.row_bounds[-1])
                sources += node.sources(tactics[architecture].values())
            compile_all(sources, architecture)
        return choices
