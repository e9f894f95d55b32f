"""A layer with its weights on the GPU, run on NumPy arrays."""

import math
from collections.abc import Mapping

import numpy as np

from mixq_onnx.ops import Linear, Packed
from mixq_onnx.plugins.driver import Buffer, Stream
from mixq_onnx.plugins.kernels.workspace import workspace_bytes
from mixq_onnx.plugins.layer import LayerSpec
from mixq_onnx.plugins.program import Program
from mixq_onnx.plugins.tactics import Tactic

_POISON = 0xFF  # NaN in every float type


class ResidentLayer:
    def __init__(self, op: Linear, packed: Packed) -> None:
        self.spec, self.dtype = LayerSpec.of(op, packed), packed.dtype
        self.stored = {name: Buffer.of(array) for name, array in packed.arrays.items()}

    def buffers(self, feed: Mapping[str, np.ndarray]) -> dict[str, Buffer]:
        """The node's inputs, then its outputs and its workspace, which are poisoned."""
        spec, m = self.spec, math.prod(feed["x"].shape[:-1])
        spec.check_shapes({name: array.shape for name, array in feed.items()})
        inputs = self.stored | {name: Buffer.of(array.astype(self.dtype, copy=False)) for name, array in feed.items()}
        written = {name: Buffer(m * spec.widths()[name] * spec.item_bytes) for name in spec.op.outputs}
        written["workspace"] = Buffer(workspace_bytes(spec, m))
        for buffer in written.values():
            buffer.fill(_POISON)
        return {name: inputs[name] for name in spec.op.inputs} | written

    def outputs(self, buffers: Mapping[str, Buffer], rows: tuple[int, ...]) -> dict[str, np.ndarray]:
        return {
            name: buffers[name].read((*rows, self.spec.widths()[name]), self.dtype) for name in self.spec.op.outputs
        }

    def run(self, feed: Mapping[str, np.ndarray], tactic: Tactic | None = None) -> dict[str, np.ndarray]:
        rows, buffers, stream = feed["x"].shape[:-1], self.buffers(feed), Stream()
        *addresses, workspace = (buffer.address for buffer in buffers.values())
        m = math.prod(rows)
        Program.for_rows(self.spec, m, tactic).run(m, tuple(addresses), workspace, stream.handle)
        stream.synchronize()
        return self.outputs(buffers, rows)
