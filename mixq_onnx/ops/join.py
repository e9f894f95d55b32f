"""Two streams of tokens that attend together, as text and picture do in Flux and Stable Diffusion 3:

    y = rope(concat(norm(first), norm(second)))

`first` and `second` each hold Q, K and V side by side, and y has each sequence's tokens of both, in that order. The
norm and RoPE are those of heads.py, and each stream has its own gamma.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from onnx import FunctionProto

from mixq_onnx.ops.attention import head_sizes
from mixq_onnx.ops.attention_body import AttentionBody
from mixq_onnx.ops.heads import NORM_SCHEMA, rope_schema, transform_heads
from mixq_onnx.ops.op import Op, Spellings, switch
from mixq_onnx.ops.schema import THIRD_VERSION, Schema, Tensor

_WIDTH = "(H+2*Hkv)*D"
_STREAMS = Schema(
    (Tensor("first", ("B", "S1", _WIDTH)), Tensor("second", ("B", "S2", _WIDTH))),
    (Tensor("y", ("B", "S1+S2", _WIDTH)),),
    (("heads", int), ("kv_heads", int), ("head_size", int)),
)
_NORMS = NORM_SCHEMA + Schema((Tensor("second_gamma", ("H+Hkv", "D")),))


@dataclass(frozen=True)
class JoinStreams(Op):
    normed: bool = False
    rope: bool = False
    min_opset: ClassVar[int] = 13
    version: ClassVar[str] = THIRD_VERSION

    prefix: ClassVar[str] = "MixQJoinStreams"
    spellings: ClassVar[Spellings] = {"normed": switch("Normed"), "rope": switch("Rope")}

    def fixed_sizes(self, options: Mapping[str, Any]) -> dict[str, int]:
        return head_sizes(options)

    @property
    def schema(self) -> Schema:
        rope = rope_schema("B or 1", "S1+S2") if self.rope else Schema()
        return _STREAMS + (_NORMS if self.normed else Schema()) + rope

    def reference(self, inputs: dict[str, np.ndarray], options: Mapping[str, float]) -> np.ndarray:
        streams = inputs["first"], inputs["second"]
        joined = {**inputs, "qkv": np.concatenate(streams, 1)}
        if self.normed:
            gammas = np.stack([inputs["gamma"], inputs["second_gamma"]])
            joined["gamma"] = gammas.repeat([stream.shape[1] for stream in streams], 0)
        return transform_heads(joined, options)

    def function(self, opset: int) -> FunctionProto:
        b = AttentionBody(opset, self, int8=False)
        return self._function_of(b, [b.narrow(b.joined())])
