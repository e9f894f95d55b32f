"""The one description of a MixQ op's inputs, outputs and attributes, which everything else reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnx import TensorProto

FORMAT_VERSION = "1"
"""Each op keeps the version of the format that it came with. This is the first."""
SECOND_VERSION, THIRD_VERSION = "2", "3"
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
    """Whether the host reads its first number. Launches see it as the length of a vector without contents."""

    def type_in(self, dtype: int) -> int:
        """Return ONNX's number for its type, in a node of this float type."""
        short = TensorProto.FLOAT16 if dtype == TensorProto.FLOAT else dtype
        return {FLOAT_TYPE: dtype, SHORT_FLOAT_TYPE: short}.get(self.element_type, self.element_type)

    def shape_for(self, sizes: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in self.shape)

    def axes_of(self, dims: Sequence[Any]) -> dict[str | int, Sequence[Any]]:
        """Return the dimensions that each of its axes has in a value's shape, or none if the rank doesn't fit."""
        spare = len(dims) - len(self.shape)
        if self.shape[0] == TOKENS and spare >= -1:
            return {TOKENS: dims[: spare + 1], **{axis: [dims[spare + i]] for i, axis in enumerate(self.shape) if i}}
        return {} if spare else {axis: [dim] for axis, dim in zip(self.shape, dims, strict=True)}


@dataclass(frozen=True)
class Schema:
    inputs: tuple[Tensor, ...] = ()
    outputs: tuple[Tensor, ...] = ()
    attributes: tuple[tuple[str, type[int] | type[float]], ...] = ()
    """Those beside `dtype`, `plugin_namespace` and `plugin_version`, which every op has."""

    def __add__(self, other: "Schema") -> "Schema":
        return Schema(self.inputs + other.inputs, self.outputs + other.outputs, self.attributes + other.attributes)
