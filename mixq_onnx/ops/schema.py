"""The one description of a MixQ op's inputs, outputs and attributes, which everything else reads."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from onnx import FunctionProto, TensorProto, helper

from mixq_onnx.ops.builder import DOMAIN, Builder

NAMESPACE = ""
FORMAT_VERSION = "1"
"""Each op keeps the version of the format that it came with. This is the first."""
SECOND_VERSION = "2"
FLOAT_TYPE = 0
"""It stands for the node's own float type, which its attribute `dtype` names."""
SHORT_FLOAT_TYPE = -1
"""It stands for that type too, but for fp16 in an fp32 node."""
TOKENS = "..."
"""It stands for any number of leading axes."""


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[str | int, ...]
    """Each axis is a number, or the name of one of the op's sizes."""
    element_type: int = FLOAT_TYPE
    stored: bool = False
    """Whether it is an initializer."""
    is_length: bool = False
    """Whether it is one number that the host reads. Launches see it as the length of a vector without contents."""

    def type_in(self, dtype: int) -> int:
        """Return ONNX's number for its type, in a node of this float type."""
        short = TensorProto.FLOAT16 if dtype == TensorProto.FLOAT else dtype
        return {FLOAT_TYPE: dtype, SHORT_FLOAT_TYPE: short}.get(self.element_type, self.element_type)

    def shape_for(self, sizes: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in self.shape)


@dataclass(frozen=True)
class Schema:
    inputs: tuple[Tensor, ...] = ()
    outputs: tuple[Tensor, ...] = ()
    attributes: tuple[tuple[str, type[int] | type[float]], ...] = ()
    """Those beside `dtype`, `plugin_namespace` and `plugin_version`, which every op has."""

    def __add__(self, other: "Schema") -> "Schema":
        return Schema(self.inputs + other.inputs, self.outputs + other.outputs, self.attributes + other.attributes)


class Op(ABC):
    """A subclass gives the schema, and defines the op twice: by a NumPy reference and by an ONNX function."""

    name: str

    @property
    @abstractmethod
    def schema(self) -> Schema: ...

    @property
    @abstractmethod
    def version(self) -> str:
        """That of the format with which the op came."""

    @property
    @abstractmethod
    def min_opset(self) -> int: ...

    @abstractmethod
    def function(self, opset: int) -> FunctionProto: ...

    def _function_of(self, b: Builder, results: Iterable[str]) -> FunctionProto:
        """Return the function whose nodes are the builder's, and whose outputs are copies of the results."""
        # Concat only copies. ONNX Runtime would merge a final Cast into a spelled-out LayerNorm, and then fail to load.
        return self._function_with(b, [b("Concat", value, axis=0) for value in results])

    def _function_with(self, b: Builder, outputs: Sequence[str], *domains: str) -> FunctionProto:
        """Return the function with these very outputs, whose nodes may also be of these domains."""
        opsets = [helper.make_opsetid("", b.opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
        attributes = ["plugin_namespace", "plugin_version", "dtype", *self.options]
        return helper.make_function(DOMAIN, self.name, self.inputs, outputs, b.nodes, opsets, attributes)

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        """The inputs, and then the outputs."""
        return {tensor.name: tensor for tensor in (*self.schema.inputs, *self.schema.outputs)}

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(tensor.name for tensor in self.schema.inputs)

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        return tuple(tensor.name for tensor in self.schema.outputs)

    @cached_property
    def stored(self) -> tuple[str, ...]:
        return tuple(tensor.name for tensor in self.schema.inputs if tensor.stored)

    @cached_property
    def takes_length(self) -> bool:
        """Whether it has an input that is a length, which is then its second."""
        return any(tensor.is_length for tensor in self.schema.inputs)

    @cached_property
    def options(self) -> dict[str, type[int] | type[float]]:
        """The type of each of the schema's attributes."""
        return dict(self.schema.attributes)

    def input_types(self, dtype: int) -> dict[str, int]:
        return {tensor.name: tensor.type_in(dtype) for tensor in self.schema.inputs}

    def attributes(self, options: Mapping[str, float], dtype: np.dtype) -> dict[str, Any]:
        """Return every attribute of a node."""
        return {
            "plugin_namespace": NAMESPACE,
            "plugin_version": self.version,
            "dtype": helper.np_dtype_to_tensor_dtype(np.dtype(dtype)),
            **{name: kind(options[name]) for name, kind in self.options.items()},
        }
