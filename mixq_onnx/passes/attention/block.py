"""This module defines the neutral form to which all attention is reduced: softmax(scale * q.k + bias) @ v."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from onnx import NodeProto

from mixq_onnx.graph.shapes.sizes import Dim
from mixq_onnx.passes.attention.expressions import Expression, Step, Term
from mixq_onnx.passes.base import Declined

Arrangement = Literal["heads", "batched", "tokens", "rows"]
"""[B,H,S,D], [B*H,S,D], [B,S,H*D] and [B*S,H*D]."""


class Unproved(Declined):
    """This says why padding stays in a block of the right form. Unlike other reasons, it doesn't stop the run."""


@dataclass(frozen=True)
class Extent:
    batch: Dim
    heads: int
    queries: Dim
    keys: Dim
    head_size: int


@dataclass(frozen=True)
class Norm:
    gamma: np.ndarray
    """[H+Hkv,D]."""
    epsilon: float


@dataclass(frozen=True)
class Rope:
    cos: Expression
    sin: Expression
    size: int
    interleaved: bool


@dataclass(frozen=True)
class HeadSteps:
    """These are the steps of `ops/heads.py` that Q and K have yet to go through."""

    norm: Norm | None = None
    rope: Rope | None = None


@dataclass(frozen=True)
class Stream:
    """These are the projections of some tokens, and the norm that their heads have yet to go through."""

    values: tuple[str, ...]
    norm: Norm | None


@dataclass(frozen=True)
class Operands:
    """These are Q, K and V in one arrangement. The scale includes those factors that they are read without."""

    values: tuple[Expression, ...]
    """By token, they may be one value that holds the three side by side."""
    kv_heads: int
    scale: float
    steps: HeadSteps = HeadSteps()
    second: Stream | None = None
    """Given if the values are only the first of two streams. RoPE comes after they are joined."""


@dataclass(frozen=True)
class Spelling:
    """A spelling is what the graph itself hands to the Softmax, as an expression of the product of Q and K."""

    result: Expression
    product: Term
    scale: float


@dataclass(frozen=True, kw_only=True)
class Block:
    node: NodeProto
    """Its Softmax, or its Attention."""
    dtype: np.dtype
    extent: Extent
    by_head: Operands
    by_token: Operands | None
    """Values of the graph, if all three have the same tokens, and a node can do all that comes after them."""
    bias: Expression
    """Elementwise in numbers and terms, which broadcast to [B,H,Sq,Sk]."""
    softcap: float | None = None
    sinks: np.ndarray | None = None
    """[H]."""
    spelling: Spelling | None = None
    """Given if the graph replaces or clamps scores, which the bias can only approximate."""
    key_roots: frozenset[tuple[str, int]]
    """Where the token axis of its keys comes from."""
    results: Mapping[str, Arrangement]
    """The values that hold its result, the last of the graph first."""
    caches: Mapping[str, Step] = field(default_factory=dict)
    """Other outputs of its node."""
