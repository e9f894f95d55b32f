"""This module reads the arithmetic that leads up to a layer, however an exporter has spelled it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from onnx import NodeProto, TensorProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import dtype_of
from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.passes.base import Declined

_DEEPEST = 6  # operations in a product; GELU's has three
_LARGEST_REGION = 48  # nodes, casts included


@dataclass(frozen=True)
class Region:
    """A region is the nodes that compute a layer's input from `x`, and whose other results nothing needs."""

    x: str
    nodes: tuple[NodeProto, ...]

    @property
    def inputs(self) -> list[str]:
        return [name for node in self.nodes for name in node.input]


class Terms:
    """This sees only the layer's own graph, and looks through casts that keep at least the layer's precision."""

    def __init__(self, editor: Editor, layer: QuantizedNode) -> None:
        self.editor, self.layer = editor, layer
        self.element_type = layer.tensors["column_gain"].data_type
        self.dtype = dtype_of(self.element_type)

    def origin(self, name: str) -> str:
        return self._casts(name)[-1]

    def node(self, name: str, *op_types: str) -> NodeProto | None:
        """Return the node behind a value, if it is one of these ops."""
        name = self.origin(name)
        node = self.editor.made_by(name, self.layer.node, *op_types)
        return node if node and node.output[0] == name and name not in self.editor.constants else None

    def array(self, name: str, size: int = 1) -> np.ndarray | None:
        """Return a constant that is one number or has `size` of them along its last axis, flat and in float64."""
        if name not in self.editor.constants:
            return None
        shape, _ = self.editor.constants.describe(name)
        if math.prod(shape) != 1 and not math.prod(shape) == shape[-1] == size:
            return None
        return self.editor.constants[name].read().astype(np.float64).reshape(-1)

    def number(self, name: str) -> float | None:
        return None if (array := self.array(name)) is None else float(array[0])

    def with_constant(self, name: str, op_type: str, size: int = 1) -> tuple[str, np.ndarray] | None:
        """Return the two operands of an Add or Mul of which one is a constant."""
        if node := self.node(name, op_type):
            for value, other in (node.input, reversed(node.input)):
                if (array := self.array(other, size)) is not None:
                    return value, array
        return None

    def factors(self, name: str, depth: int = _DEEPEST) -> tuple[float, list[str]]:
        """Return the value as a number times other values."""
        if (number := self.number(name)) is not None:
            return number, []
        if depth and (node := self.node(name, "Mul", "Div")):
            (left, some), (right, others) = (self.factors(operand, depth - 1) for operand in node.input)
            if node.op_type == "Mul":
                return left * right, some + others
            if right and not others:
                return left / right, some
        return 1.0, [name]

    def close(self, found: Sequence[float] | np.ndarray, wanted: Sequence[float]) -> bool:
        """Return whether numbers are equal but for rounding to the layer's type, or to five digits."""
        tolerance = max(float(ml_dtypes.finfo(self.dtype).eps), 1e-4)
        return len(found) == len(wanted) and np.allclose(found, wanted, tolerance, 0)

    def boundary(self, name: str) -> str | None:
        """Return the earliest form of a value that has the layer's type."""
        typed = [value for value in self._casts(name) if self.editor.element_type(value) == self.element_type]
        return typed[-1] if typed else None

    def region(self, *operands: str) -> Region:
        """Return the nodes from the operands to the layer's input, or decline if the layer can't take them in."""
        editor, result = self.editor, self.layer.node.input[0]
        ends = [end for end in map(self.boundary, operands) if end]
        if len(ends) < len(operands):
            raise Declined(f"its input is not {self.dtype} as the layer's is, so fusing would round it")
        widths = {editor.shapes.width(end) for end in ends}
        if not editor.shapes.same_rows(ends[0], result) or not widths <= {None, self.layer.k}:
            raise Declined("the graph doesn't prove that it keeps its input's shape")
        inner, nodes = [result], []
        for name in inner:
            if len(inner) > _LARGEST_REGION or not (node := editor.flow.producer.get(name)):
                raise Declined(f"it reads more than its input and constants, or takes over {_LARGEST_REGION} nodes")
            nodes.append(node)
            read = dict.fromkeys(node.input[:1] if node.op_type == "CastLike" else filter(None, node.input))
            inner += [value for value in read if value not in (*inner, *ends) and value not in editor.constants]
        if any(editor.is_needed(name, nodes) for node in nodes for name in node.output if name and name != result):
            raise Declined("other nodes need a value from inside it")
        return Region(ends[0], tuple(nodes))

    def _casts(self, name: str) -> list[str]:
        """List the value, then each earlier form of it."""
        exact, chain = (self.element_type, TensorProto.FLOAT, TensorProto.DOUBLE), [name]
        while cast := self.editor.made_by(chain[-1], self.layer.node, "Cast", "CastLike", "Identity"):
            if any(self.editor.element_type(value) not in exact for value in (cast.input[0], chain[-1])):
                break
            chain.append(cast.input[0])
        return chain
