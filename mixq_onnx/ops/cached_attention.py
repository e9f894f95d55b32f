"""Causal attention that also adds its keys and values to a cache. It computes ONNX Runtime's GroupQueryAttention.

qkv [B,S,(H+2*Hkv)*D]                y [B,S,H*D]
past_key, past_value [B,Hkv,P,D]     present_key, present_value [B,Hkv,max(P,total_length),D]

Sequence b has last_positions[b] + 1 tokens afterwards, of which the S new ones come last. A sequence with fewer than S
is a prompt with padding on its right. Rows of a cache past a sequence's tokens may hold anything. A present tensor may
lie in the memory of its past one, and then only the new rows are written.

The rotary form first applies RoPE to each query and key, at its position. It pairs value i of a head with value
i + rotary_size / 2, or where `interleaved` is set, each even value with the next.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from onnx import FunctionProto, TensorProto

from mixq_onnx.ops.attention import Attention, head_sizes, split_heads
from mixq_onnx.ops.builder import MICROSOFT, Builder, Ref
from mixq_onnx.ops.heads import ROPE_ATTRIBUTES, apply_rope
from mixq_onnx.ops.op import Op, Spellings, switch
from mixq_onnx.ops.schema import SECOND_VERSION, Schema, Tensor

_PARTS = "key", "value"
_SCHEMA = Schema(
    inputs=(
        Tensor("qkv", ("B", "Sq", "(H+2*Hkv)*D")),
        Tensor("total_length", ("T",), TensorProto.INT32, is_length=True),
        *(Tensor(f"past_{part}", ("B", "Hkv", "P", "D")) for part in _PARTS),
        Tensor("last_positions", ("B",), TensorProto.INT32),
    ),
    outputs=(Tensor("y", ("B", "Sq", "H*D")), *(Tensor(f"present_{part}", ("B", "Hkv", "Sk", "D")) for part in _PARTS)),
    attributes=(("heads", int), ("kv_heads", int), ("head_size", int), ("scale", float)),
)
_ROTARY = Schema(
    inputs=tuple(Tensor(name, ("positions", "angles")) for name in ("cos", "sin")),
    attributes=ROPE_ATTRIBUTES,
)


@dataclass(frozen=True)
class CachedAttention(Op):
    rotary: bool

    prefix: ClassVar[str] = "MixQAttentionCached"
    spellings: ClassVar[Spellings] = {"rotary": switch("Rotary")}
    is_plugin: ClassVar[bool] = False
    min_opset: ClassVar[int] = 13
    version: ClassVar[str] = SECOND_VERSION

    @property
    def schema(self) -> Schema:
        return _SCHEMA + _ROTARY if self.rotary else _SCHEMA

    def fixed_sizes(self, options: Mapping[str, Any]) -> dict[str, int]:
        return head_sizes(options)

    def function(self, opset: int) -> FunctionProto:
        b = Builder(opset)
        self.lower(b, self.inputs)
        b.nodes[-1].output[:] = self.outputs
        return self._function_with(b, self.outputs, MICROSOFT)

    def lower(self, b: Builder, inputs: Sequence[str]) -> Sequence[str]:
        qkv, total_length, past_key, past_value, last_positions, *tables = inputs
        options = {"num_heads": Ref("heads", int), "kv_num_heads": Ref("kv_heads", int), "scale": Ref("scale", float)}
        if self.rotary:
            options |= {"do_rotary": 1, "rotary_interleaved": Ref("interleaved", int)}
        operands = qkv, "", "", past_key, past_value, last_positions, total_length, *tables
        return b.several(len(self.outputs), "GroupQueryAttention", *operands, domain=MICROSOFT, **options)

    def reference(self, inputs: Mapping[str, np.ndarray], options: Mapping[str, float]) -> dict[str, np.ndarray]:
        """Return every output. RoPE's results are rounded to the node's type, and the rest is in float64."""
        q, k, v = split_heads(inputs["qkv"], options)
        tokens, past = q.shape[2], inputs["past_key"].shape[2]
        starts = np.maximum(inputs["last_positions"] + 1 - tokens, 0)
        if self.rotary:
            positions = starts[:, None, None] + np.arange(tokens)
            interleaved, tables = bool(options["interleaved"]), [inputs[name][positions] for name in ("cos", "sin")]
            cos, sin = (table.repeat(2, -1) if interleaved else np.tile(table, 2) for table in tables)
            q, k = (apply_rope(part, cos, sin, interleaved).astype(part.dtype) for part in (q, k))
        room = (0, 0), (0, 0), (0, max(inputs["total_length"].item() - past, 0)), (0, 0)
        keys, values = (np.pad(inputs[f"past_{part}"], room) for part in _PARTS)
        y = np.empty((len(q), tokens, q.shape[1] * q.shape[3]))
        for b, (start, end) in enumerate(zip(starts, starts + tokens, strict=True)):
            keys[b, :, start:end], values[b, :, start:end] = k[b], v[b]
            seen = {"q": q[None, b], "k": keys[None, b, :, :end], "v": values[None, b, :, :end]}
            y[b] = Attention("separate").reference(seen, {**options, "causal": 1})[0]
        return {"y": y, "present_key": keys, "present_value": values}
