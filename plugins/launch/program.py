"""One node's kernels on the current GPU, run over raw pointers by the native core."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mixq_onnx.plugins.launch.compiler import architecture_for, check_support, portable_architecture
from mixq_onnx.plugins.launch.core import Shape, Table, check
from mixq_onnx.plugins.launch.driver import Gpu, current_gpu
from mixq_onnx.plugins.launch.expressions import STORED
from mixq_onnx.plugins.launch.node import Node, Tactic, Tactics
from mixq_onnx.plugins.launch.table import bundle


def architecture_on(gpu: Gpu, node: Node, portable: bool = False) -> int:
    """Return what a node is compiled for. With `portable`, Hopper too gets the kernels of other GPUs."""
    return portable_architecture(gpu.capability, node.needs_fp8) if portable else architecture_for(gpu.capability)


def default_tactic(node: Node, rows: int, gpu: Gpu, portable: bool = False) -> Tactic:
    return node.candidates(node.bounds(rows)[-1], architecture_on(gpu, node, portable), gpu.multiprocessors)[0]


class Program:
    """Making one loads its kernels, and freeing it unloads them. Running it never allocates, compiles or waits."""

    def __init__(
        self,
        node: Node,
        tactics: Tactics,
        compiled: Mapping[str, bytes] | None = None,
        *,
        settled: int = STORED,
        portable: bool = False,
    ) -> None:
        """`settled` says which inputs the launch just before this node's can't be writing, as `SETTLED` describes."""
        self._settled = settled
        gpu = current_gpu()
        check_support(gpu.capability, node.needs_fp8)
        self.node, self._stored = node, list(node.input_shapes(node.any_size()).items())
        self.varying = {name: node.op.inputs.index(name) for name in node.varying}
        """The position of each input whose shape changes from call to call."""
        self._table = Table(bundle({node: {architecture_on(gpu, node, portable): tactics}}, compiled=compiled))
        self._table.load()

    @classmethod
    def for_rows(cls, node: Node, rows: int, tactic: Tactic | None = None, *, portable: bool = False) -> "Program":
        """Make a program for this many rows alone, with the default tactic unless one is given."""
        return cls(node, {rows: tactic or default_tactic(node, rows, current_gpu(), portable)}, portable=portable)

    def call(
        self, shapes: Mapping[str, Shape], addresses: Sequence[int], workspace: int, stream: int
    ) -> Callable[[], Any]:
        """Pack the arguments of `run`, and return the bare call of the core."""
        every_shape: list[Any] = [shapes.get(name, stored) for name, stored in self._stored]
        return self._table.call(every_shape, addresses, workspace, stream, self._settled)

    def run(self, shapes: Mapping[str, Shape], addresses: Sequence[int], workspace: int, stream: int) -> None:
        """Launch the kernels. The workspace may hold anything.

        `shapes` has at least the varying inputs. `addresses` are those of all the op's inputs, then of its outputs.
        """
        check(self.call(shapes, addresses, workspace, stream)())
