"""One node's kernels on the current GPU, run over raw pointers by the native core."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from mixq_onnx.plugins.launch.compiler import architecture_for, check_support
from mixq_onnx.plugins.launch.core import Shape, Table, check
from mixq_onnx.plugins.launch.driver import Gpu, current_gpu
from mixq_onnx.plugins.launch.expressions import STORED
from mixq_onnx.plugins.launch.node import Node, Tactic, Tactics
from mixq_onnx.plugins.launch.table import bundle


def default_tactic(node: Node, rows: int, gpu: Gpu) -> Tactic:
    return node.candidates(node.bounds(rows)[-1], architecture_for(gpu.capability), gpu.multiprocessors)[0]


class Program:
    """Making one loads its kernels, and freeing it unloads them. Running it never allocates, compiles or waits."""

    def __init__(
        self, node: Node, tactics: Tactics, compiled: Mapping[str, bytes] | None = None, *, settled: int = STORED
    ) -> None:
        """`settled` says which inputs the launch just before this node's can't be writing, as `SETTLED` describes."""
        self._settled = settled
        capability = current_gpu().capability
        check_support(capability, node.needs_fp8)
        self.node, self._stored = node, list(node.input_shapes(node.any_size()).items())
        self.varying = {name: node.op.inputs.index(name) for name in node.varying}
        """The position of each input whose shape changes from call to call."""
        self._table = Table(bundle({node: {architecture_for(capability): tactics}}, compiled=compiled))
        self._table.load()

    @classmethod
    def for_rows(cls, node: Node, rows: int, tactic: Tactic | None = None) -> "Program":
        """Make a program for this many rows alone, with the default tactic unless one is given."""
        return cls(node, {rows: tactic or default_tactic(node, rows, current_gpu())})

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
