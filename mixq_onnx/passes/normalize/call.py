"""This module shows one of ONNX Runtime's nodes to the rule that expands it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from mixq_onnx.graph.model import cast, dtype_of
from mixq_onnx.graph.shapes.prover import Shapes
from mixq_onnx.graph.walk import attributes
from mixq_onnx.ops.builder import Builder
from mixq_onnx.passes.base import Declined


@dataclass(frozen=True)
class Call:
    node: NodeProto
    shapes: Shapes
    element_types: Mapping[str, int]

    def inputs(self, count: int) -> list[str]:
        """Return the first inputs, with "" for those that are left out. A node with any further input is declined."""
        if any(self.node.input[count:]):
            raise Declined(f"only its first {count} inputs are supported")
        return [*self.node.input, *[""] * count][:count]

    def options(self, **defaults: Any) -> list[Any]:
        """Return these attributes. A node that sets any other to something but 0 is declined."""
        given = attributes(self.node)
        if other := [name for name, value in given.items() if name not in defaults and value not in (0, b"NONE")]:
            raise Declined(f"its attribute {other[0]} is not supported")
        return [given.get(name, default) for name, default in defaults.items()]

    def dtype(self, name: str) -> np.dtype:
        if name not in self.element_types:
            raise Declined(f"the type of its input {self._number(name)} is unknown")
        return dtype_of(self.element_types[name])

    def number(self, value: float, like: str) -> np.ndarray:
        """Return a constant in the float type of a value. One that is too large for that type stays finite."""
        return cast(np.array(value, np.float64), self.dtype(like))

    def cast_like(self, b: Builder, value: str, like: str) -> str:
        return b("Cast", value, to=helper.np_dtype_to_tensor_dtype(self.dtype(like)))

    def rank(self, name: str) -> int:
        if (axes := self.shapes.rank(name)) is None:
            raise Declined(f"the rank of its input {self._number(name)} is unknown")
        return axes

    def width(self, name: str) -> int:
        """Return the size of a value's last axis."""
        if not (size := self.shapes.width(name)):
            raise Declined(f"the width of its input {self._number(name)} is unknown")
        return size

    def _number(self, name: str) -> int:
        return list(self.node.input).index(name)


Rule = Callable[[Builder, Call], Sequence[str]]
"""It adds the standard nodes, and returns the node's outputs in order, with "" for any that it can't give."""


def size_of(b: Builder, value: str, axis: int) -> str:
    """Add the nodes for the size of one axis, as a scalar."""
    return b("Gather", b("Shape", value), axis)


def with_bias(b: Builder, value: str, bias: str) -> str:
    return b("Add", value, bias) if bias else value
