"""A node with its stored tensors on the GPU, run on NumPy arrays."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from mixq_onnx.graph.model import dtype_of
from mixq_onnx.plugins.launch.driver import Buffer, Stream
from mixq_onnx.plugins.launch.node import Node, Tactic
from mixq_onnx.plugins.launch.program import Program

_POISON = 0xFF  # NaN in every float type


@dataclass(frozen=True)
class Placed:
    """One feed on the GPU."""

    rows: int
    shapes: dict[str, tuple[int, ...]]
    """Those of the node's inputs."""
    buffers: dict[str, Buffer]
    """The node's inputs, then its outputs."""
    workspace: Buffer
    output_shapes: dict[str, tuple[int, ...]]
    output_types: dict[str, np.dtype]

    def launch(self, program: Program, stream: Stream, replacing: Mapping[str, Buffer] | None = None) -> None:
        addresses = tuple(buffer.address for buffer in {**self.buffers, **(replacing or {})}.values())
        program.run(self.shapes, addresses, self.workspace.address, stream.handle)

    def poison(self) -> None:
        """Fill the outputs and the workspace with NaN, so that a value that is never written shows."""
        for buffer in (*map(self.buffers.__getitem__, self.output_shapes), self.workspace):
            buffer.fill(_POISON)

    def read_rows(self, name: str, rows: Iterable[int]) -> np.ndarray:
        """Return some rows of an output, taken as a matrix."""
        buffer, width, dtype = self.buffers[name], self.output_shapes[name][-1], self.output_types[name]
        return np.stack([buffer.read((width,), dtype, int(row) * width * dtype.itemsize) for row in rows])

    def outputs(self) -> dict[str, np.ndarray]:
        return {
            name: self.buffers[name].read(shape, self.output_types[name]) for name, shape in self.output_shapes.items()
        }


class Resident:
    def __init__(self, node: Node, stored: Mapping[str, np.ndarray]) -> None:
        self.node, self._shapes = node, {name: array.shape for name, array in stored.items()}
        self.stored = {name: Buffer.of(array) for name, array in stored.items()}

    def place(self, feed: Mapping[str, np.ndarray]) -> Placed:
        """Copy a feed to the GPU, beside poisoned outputs and a poisoned workspace."""
        node, shapes = self.node, self._shapes | {name: array.shape for name, array in feed.items()}
        shapes |= {
            tensor.name: (int(feed[tensor.name].flat[0]),) for tensor in node.op.schema.inputs if tensor.is_length
        }
        size, output_shapes = node.size(shapes), node.outputs_for(shapes)
        types = {name: dtype_of(kind) for name, kind in node.op.output_types(node.spec.dtype).items()}
        outputs = {name: Buffer(math.prod(shape) * types[name].itemsize) for name, shape in output_shapes.items()}
        workspace = Buffer(node.workspace_bytes(size))
        inputs = {name: self.stored.get(name) or Buffer.of(feed[name]) for name in node.op.inputs}
        placed = Placed(node.rows(size), shapes, inputs | outputs, workspace, output_shapes, types)
        placed.poison()
        return placed

    def run(self, feed: Mapping[str, np.ndarray], tactic: Tactic | None = None) -> dict[str, np.ndarray]:
        return self.run_placed(self.place(feed), tactic)

    def run_placed(self, placed: Placed, tactic: Tactic | None = None) -> dict[str, np.ndarray]:
        """Launch the node once on these buffers, and return its outputs."""
        program, stream = Program.for_rows(self.node, placed.rows, tactic), Stream()
        placed.launch(program, stream)
        stream.synchronize()
        return placed.outputs()
