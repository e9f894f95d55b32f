"""This module shows one of ONNX Runtime's nodes to the function that expands it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import NodeProto, helper

from mixq_onnx.graph.model import cast, dtype_of
from mixq_onnx.graph.schemas import runtime_defaults
from mixq_onnx.graph.shapes.prover import Shapes
from mixq_onnx.graph.walk import attributes
from mixq_onnx.ops.builder import Builder
from mixq_onnx.passes.base import Declined

_ATTENTION = {"scale": 0.0, "mask_filter_value": -10000.0}
_OVER_A_CACHE = {
    "scale": 0.0, "softcap": 0.0, "do_rotary": 0, "rotary_interleaved": 0,
    "qk_norm_epsilon": 1e-6, "k_quant_type": b"NONE", "v_quant_type": b"NONE",
}  # fmt: skip
_KERNEL_DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    "Attention": {
        **_ATTENTION, "qkv_hidden_sizes": (), "do_rotary": 0, "rotary_embedding_dim": 0, "past_present_share_buffer": 0
    },
    "MultiHeadAttention": _ATTENTION,
    "GroupQueryAttention": {
        **_OVER_A_CACHE, "kv_cache_bit_width": 0, "q_norm_epsilon": None, "k_norm_epsilon": None,
        "causal": 1, "sliding_window_cache": 0,  # The schemas of older releases lack these.
    },
    "PagedAttention": {**_OVER_A_CACHE, "is_causal": 1, "rotary_offset": 0, "v_head_size": 0},
    "RotaryEmbedding": {
        "scale": 1.0, "interleaved": 0, "num_heads": 0, "rotary_embedding_dim": 0, "is_packed_batching": 0
    },
    "EmbedLayerNormalization": {"mask_index_type": 1},
}  # fmt: skip
"""By op type, what ONNX Runtime's kernels take for an attribute to which the schema gives no default."""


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

    def options(self, *names: str) -> list[Any]:
        """Return these attributes. A node that sets any other to something but its default is declined."""
        node, given = self.node, attributes(self.node)
        defaults = {**_KERNEL_DEFAULTS.get(node.op_type, {}), **runtime_defaults(node.domain, node.op_type)}
        if other := [name for name, value in given.items() if name not in names and value != defaults.get(name)]:
            raise Declined(f"its attribute {other[0]} is not supported")
        if missing := [name for name in names if name not in given and name not in defaults]:
            raise Declined(f"it has no attribute {missing[0]}")
        return [given[name] if name in given else defaults[name] for name in names]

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


Expansion = Callable[[Builder, Call], Sequence[str]]
"""It adds the standard nodes, and returns the node's outputs in order, with "" for any that it can't give."""


def size_of(b: Builder, value: str, axis: int) -> str:
    """Add the nodes for the size of one axis, as a scalar."""
    return b("Gather", b("Shape", value), axis)


def with_bias(b: Builder, value: str, bias: str) -> str:
    return b("Add", value, bias) if bias else value
