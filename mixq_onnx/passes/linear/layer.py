"""This module defines a linear layer, in the one form that MatMul and Gemm are both reduced to."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from mixq_onnx.graph.constants import Constant

Permutation = tuple[int, ...] | None


class ExpertPlace(NamedTuple):
    """This says where in a mixture of experts a layer is."""

    mixture: str
    side: str
    number: int
    narrowest: int
    """The smaller K of the expert's two layers."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer:
    """A layer computes output = transpose(transpose(input) @ weight[N,K].T + bias) + beta * addend."""

    key: str
    """Unique in the model and the same on every run: the node's name, or its weight's if it has none."""
    aliases: tuple[str, ...]
    """Other names that filters match."""
    op_type: str
    product: str
    """The node's own output, by which the node is found."""
    input: str
    output: str
    """The product, or the output of the Add that is folded in as the bias."""
    n: int
    k: int
    dtype: np.dtype
    weight: Constant
    stored_transposed: bool
    """Whether `weight` is [K,N]."""
    alpha: float = 1.0
    bias: Constant | None = None
    beta: float = 1.0
    addend: str | None = None
    """A Gemm's third input, where that isn't a bias."""
    input_perm: Permutation = None
    output_perm: Permutation = None
    is_head: bool = False
    makes_angles: bool = False
    """Whether it multiplies positions by frequencies for Sin or Cos, as a rotary embedding does."""
    expert: ExpertPlace | None = None

    def read_weight(self) -> np.ndarray:
        """Return [N,K] in fp32. It may be a transposed view, and read-only."""
        return next(self.read_channels(self.n))

    def read_channels(self, count: int, every: int = 1) -> Iterator[np.ndarray]:
        """Yield the weight `count` rows at a time, so that it is never whole in fp32, or one in `every` parts."""
        weight = self.weight.read()
        weight = weight.reshape(self.k, self.n).T if self.stored_transposed else weight.reshape(self.n, self.k)
        for start in range(0, self.n, count * every):
            part = weight[start : start + count].astype(np.float32, copy=False)
            yield part if self.alpha == 1 else part * np.float32(self.alpha)

    def read_bias(self) -> np.ndarray | None:
        """Return the bias as [N] in fp32."""
        if self.bias is None:
            return None
        return np.broadcast_to(self.bias.read().astype(np.float32).reshape(-1), self.n) * np.float32(self.beta)


@dataclass(frozen=True)
class Skipped:
    """This describes a matrix product that stays as it is."""

    key: str
    op_type: str
    reason: str


def module_names(node: NodeProto) -> list[str]:
    """Return the names of the PyTorch modules from which a node was exported."""
    scopes = "".join(entry.value for entry in node.metadata_props if entry.key == "pkg.torch.onnx.name_scopes")
    return [name for name in re.findall(r"'([^']*)'", scopes) if name]
