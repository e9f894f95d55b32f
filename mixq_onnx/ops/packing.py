"""The ops that lay a batch's tokens end to end, and that put them back.

TokenOrder   real [B,S], which is 1 at the real tokens    order [B*S], places [B,S], offsets [B+1], count [1]
Pack         x [B|1,S,K], order [T]                       y [T,K]      y[t] = row order[t] % (rows of x) of x
Unpack       x [T,K], places [B,S]                        y [B,S,K]    y[b,s] = x[places[b,s]], or zeros for -1

`order` lists the flat positions that are kept, and after those `count` the others. `places` has each position's row in
that list, or -1 if it isn't kept. Sequence b has the rows from offsets[b] to offsets[b + 1].
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from onnx import TensorProto

from mixq_onnx.ops.builder import Builder
from mixq_onnx.ops.lowered import LoweredOp
from mixq_onnx.ops.op import Spellings, switch
from mixq_onnx.ops.schema import Schema, Tensor

_ORDER, _PLACES = Tensor("order", ("T",), TensorProto.INT32), Tensor("places", ("B", "S"), TensorProto.INT32)
_ZERO, _ONE = np.int32(0), np.int32(1)


@dataclass(frozen=True)
class TokenOrder(LoweredOp):
    trims: bool = False
    """Whether every token keeps its position. A sequence then loses only what follows its last real token, and one that
    starts with padding loses nothing. Otherwise just the real tokens are kept."""

    prefix: ClassVar[str] = "MixQTokenOrder"
    spellings: ClassVar[Spellings] = {"trims": switch("Trimmed")}
    schema: ClassVar[Schema] = Schema(
        (Tensor("real", ("B", "S"), TensorProto.INT32),),
        (_ORDER, _PLACES, Tensor("offsets", ("B+1",), TensorProto.INT32), Tensor("count", ("one",), TensorProto.INT32)),
    )

    def fixed_sizes(self, options: Mapping[str, Any]) -> dict[str, int]:
        return {"one": 1}

    def reference(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        kept = inputs["real"] != 0
        if self.trims:
            kept = np.logical_or.accumulate(kept[:, ::-1], axis=1)[:, ::-1] | ~kept[:, :1]
        places = np.where(kept, kept.cumsum().reshape(kept.shape) - 1, -1)
        values = np.argsort(~kept, axis=None, stable=True), places, [0, *kept.sum(1).cumsum()], [kept.sum()]
        return {name: np.array(value, np.int32) for name, value in zip(self.outputs, values, strict=True)}

    def lower(self, b: Builder, inputs: Sequence[str]) -> Sequence[str]:
        """TensorRT-RTX has neither NonZero nor Compress, so each position is scattered to its row."""
        kept = b("Cast", inputs[0], to=TensorProto.BOOL)
        if self.trims:
            is_before_a_token = b("Greater", b("CumSum", inputs[0], 1, reverse=1), _ZERO)
            kept = b("Or", is_before_a_token, b("Equal", b("Slice", inputs[0], [0], [1], [1]), _ZERO))
        flags = b("Cast", kept, to=TensorProto.INT32)
        lengths = b("ReduceSum", flags, [1], keepdims=0)
        count, starts = b("ReduceSum", lengths), b("CumSum", lengths, 0, exclusive=1)
        so_far = b("Add", b("CumSum", flags, 1), b("Unsqueeze", starts, [1]))
        flat_so_far = b("Reshape", so_far, [-1])
        rows = b("Cast", b("Range", 0, b("Squeeze", b("Shape", flat_so_far), [0]), 1), to=TensorProto.INT32)
        if_kept, if_dropped = b("Sub", flat_so_far, _ONE), b("Sub", b("Add", count, rows), flat_so_far)
        order = b("ScatterElements", rows, b("Where", b("Reshape", kept, [-1]), if_kept, if_dropped), rows)
        return order, b("Sub", b("Mul", so_far, flags), _ONE), b("Concat", starts, count, axis=0), count


@dataclass(frozen=True)
class MoveRows(LoweredOp):
    unpacks: bool

    prefix: ClassVar[str] = "MixQTokens"
    spellings: ClassVar[Spellings] = {"unpacks": {False: "Pack", True: "Unpack"}}

    @property
    def schema(self) -> Schema:
        padded, packed = ("B", "S", "K"), ("T", "K")
        if self.unpacks:
            return Schema((Tensor("x", packed), _PLACES), (Tensor("y", padded),))
        return Schema((Tensor("x", padded), _ORDER), (Tensor("y", packed),))

    def reference(self, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        x = inputs["x"]
        if self.unpacks:
            return {"y": np.pad(x, [(0, 1), (0, 0)])[inputs["places"]]}
        rows = x.reshape(x.shape[0] * x.shape[1], x.shape[2])
        return {"y": rows[inputs["order"] % max(len(rows), 1)]}

    def lower(self, b: Builder, inputs: Sequence[str]) -> Sequence[str]:
        x, indices = inputs
        if self.unpacks:
            return [b("Gather", b("Pad", x, [1, 0, 0, 0]), b("Add", indices, _ONE))]
        rows = b("Flatten", x, axis=2)
        size = b("Cast", b("Max", b("Gather", b("Shape", rows), [0]), [1]), to=TensorProto.INT32)
        return [b("Gather", rows, b("Mod", indices, size))]
