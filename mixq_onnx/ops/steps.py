"""The small ops around a decoder's blocks in one step of generating. Sequences have their padding on the right.

LastPositions       mask [B,T]                        y [B] = sum(mask) - 1
LastToken           x [B,S,K], last_positions [B]     y [B,1,K], the row of each sequence's last real token
SwitchedPositions   ids [B,S], last_positions [B]     y [B,S], each new token's row in two tables of RoPE

The first of those tables has `limit` rows, and serves while no sequence is longer than that. The second follows it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from onnx import TensorProto

from mixq_onnx.ops.builder import Builder, Ref
from mixq_onnx.ops.lowered import LoweredOp
from mixq_onnx.ops.op import Spellings
from mixq_onnx.ops.schema import Schema, Tensor

_INT32, _INT64 = TensorProto.INT32, TensorProto.INT64
_LAST = Tensor("last_positions", ("B",), _INT32)


def _column_and_last_row(b: Builder, tokens: str, last_positions: str) -> tuple[str, str]:
    """Add the nodes for the last positions as int64 [B,1], and for S - 1."""
    return b("Unsqueeze", b("Cast", last_positions, to=_INT64), [1]), b("Sub", b("Gather", b("Shape", tokens), 1), 1)


@dataclass(frozen=True)
class LastPositions(LoweredOp):
    prefix: ClassVar[str] = "MixQLastPositions"
    spellings: ClassVar[Spellings] = {}
    schema: ClassVar[Schema] = Schema((Tensor("mask", ("B", "S"), _INT64),), (Tensor("y", ("B",), _INT32),))

    def reference(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        return {"y": (inputs["mask"].sum(1) - 1).astype(np.int32)}

    def lower(self, b: Builder, inputs: Sequence[str]) -> Sequence[str]:
        return [b("Cast", b("Sub", b("ReduceSum", inputs[0], [1], keepdims=0), 1), to=_INT32)]


@dataclass(frozen=True)
class LastToken(LoweredOp):
    """Only a first prompt has padding, so a sequence with more tokens than S ends in the last row."""

    prefix: ClassVar[str] = "MixQLastToken"
    spellings: ClassVar[Spellings] = {}
    schema: ClassVar[Schema] = Schema((Tensor("x", ("B", "S", "K")), _LAST), (Tensor("y", ("B", 1, "K")),))

    def reference(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        x = inputs["x"]
        return {"y": x[np.arange(len(x)), inputs["last_positions"].clip(0, x.shape[1] - 1), None]}

    def lower(self, b: Builder, inputs: Sequence[str]) -> Sequence[str]:
        rows = b("Max", b("Min", *_column_and_last_row(b, *inputs)), 0)
        return [b("GatherND", inputs[0], b("Unsqueeze", rows, [2]), batch_dims=1)]


@dataclass(frozen=True)
class SwitchedPositions(LoweredOp):
    prefix: ClassVar[str] = "MixQSwitchedPositions"
    spellings: ClassVar[Spellings] = {}
    schema: ClassVar[Schema] = Schema(
        (Tensor("ids", ("B", "S"), _INT64), _LAST), (Tensor("y", ("B", "S"), _INT64),), (("limit", int),)
    )

    def reference(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        last, limit, tokens = inputs["last_positions"].astype(np.int64), inputs["limit"], inputs["ids"].shape[1]
        return {"y": np.maximum(last[:, None] + 1 - tokens, 0) + np.arange(tokens) + limit * (last >= limit).any()}

    def lower(self, b: Builder, inputs: Sequence[str]) -> Sequence[str]:
        (last, last_row), limit = _column_and_last_row(b, *inputs), b("Constant", value_int=Ref("limit", int))
        own = b("Add", b("Max", b("Sub", last, last_row), 0), b("Range", 0, b("Add", last_row, 1), 1))
        return [b("Add", own, b("Where", b("Less", b("ReduceMax", last), limit), 0, limit))]
