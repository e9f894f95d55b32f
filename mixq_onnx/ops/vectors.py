"""Vectors that differ from sequence to sequence, as adaLN's scale, shift and gate do.

One layer computes all such vectors of a block, side by side. An op takes that layer's output whole, and attributes say
where its vectors start, so no Split has to run.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from mixq_onnx.ops.builder import Builder, Ref
from mixq_onnx.ops.schema import Schema, Tensor

SEQUENCES = "B"
"""The size that counts the rows of such an input. x is then [B,S,K], or has any batch if B is 1."""
ALIGNMENT = 8
"""The kernels load up to so many values at once."""


@dataclass(frozen=True)
class Vectors:
    name: str
    """That of the input."""
    starts: tuple[str, ...]
    """For each vector, the attribute that holds its first column."""
    length: str
    """The layer's size, K or N, that each vector has."""

    @property
    def width(self) -> str:
        """The attribute that holds the input's columns."""
        return f"{self.name}_width"

    @property
    def schema(self) -> Schema:
        attributes = tuple((name, int) for name in (self.width, *self.starts))
        return Schema((Tensor(self.name, (SEQUENCES, self.width)),), attributes=attributes)

    def side_by_side(self, length: int, first: int = 0) -> dict[str, int]:
        """Return the attributes for vectors that follow each other from this column to the input's end."""
        starts = {name: first + index * length for index, name in enumerate(self.starts)}
        return {self.width: first + len(starts) * length, **starts}

    def fault(self, options: Mapping[str, int], length: int) -> str | None:
        """Say why the kernels can't read vectors from the places that these attributes give, if they can't."""
        width, starts, step = options[self.width], [options[name] for name in self.starts], math.gcd(length, ALIGNMENT)
        if not width % step and all(start in range(0, width - length + 1, step) for start in starts):
            return None
        return (
            f"can't read {length} values from each of the columns {starts} of a {self.name} that has {width}: "
            f"they must fit, and all these numbers be multiples of {step}"
        )

    def read(self, whole: np.ndarray, options: Mapping[str, float], shape: tuple[int, ...]) -> list[np.ndarray]:
        """Return each vector for every token of a value of this shape."""
        by_token = whole.repeat(math.prod(shape[:-1]) // max(len(whole), 1), axis=0)
        return [by_token[:, int(options[name]) :][:, : shape[-1]].reshape(shape) for name in self.starts]

    def nodes(self, b: Builder) -> list[str]:
        """Add each vector to an op's function, as [B,1,length] in fp32."""
        whole = b("Unsqueeze", b.fp32(self.name), [1])
        length = b("Shape", {"K": "column_gain", "N": "scale"}[self.length])
        starts = [b("Unsqueeze", b("Constant", value_int=Ref(name, int)), [0]) for name in self.starts]
        return [b("Slice", whole, start, b("Add", start, length), [2]) for start in starts]


MODULATION = Vectors("modulation", ("scale_start", "shift_start"), "K")
GATE = Vectors("gate", ("gate_start",), "N")
