"""The ops that turn a model's ids into its first activations.

Lookup      ids [B,S], table [V,K], gain [K], shift [K]    y [B,S,K] = table[ids] * gain + shift
            An INT8 table has a scale [V] for its rows. Up to two more tables add their rows, each by ids [B|1,S].
Positions   ids [B,S]                                      y [B,S] = first + the tokens so far, or first at padding

As in a Gather, a negative id counts from a table's end. On a GPU an id outside the table gives a row of zeros.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from onnx import TensorProto

from mixq_onnx.ops.builder import Builder, Ref
from mixq_onnx.ops.lowered import LoweredOp
from mixq_onnx.ops.op import Spellings, switch
from mixq_onnx.ops.schema import FLOAT_TYPE, Schema, Tensor

MOST_TABLES = 3
_IDS = Tensor("ids", ("B", "S"), TensorProto.INT64)


@dataclass(frozen=True)
class Lookup(LoweredOp):
    int8: bool = False
    """Whether the first table is INT8."""
    tables: int = 1

    prefix: ClassVar[str] = "MixQLookup"
    spellings: ClassVar[Spellings] = {"int8": switch("Int8"), "tables": {1: "", 2: "Of2", 3: "Of3"}}

    @property
    def pairs(self) -> list[tuple[str, str]]:
        """The names of each table and of its ids."""
        return [("table", "ids"), *((f"table_{n}", f"ids_{n}") for n in range(2, self.tables + 1))]

    @property
    def schema(self) -> Schema:
        inputs = [_IDS, Tensor("table", ("V", "K"), TensorProto.INT8 if self.int8 else FLOAT_TYPE)]
        inputs += [Tensor("scale", ("V",), TensorProto.FLOAT)] if self.int8 else []
        inputs += [Tensor(name, ("K",), TensorProto.FLOAT, stored=True) for name in ("gain", "shift")]
        for n, (table, ids) in enumerate(self.pairs[1:], 2):
            inputs += [Tensor(ids, (f"B{n}", "S"), TensorProto.INT64), Tensor(table, (f"V{n}", "K"))]
        return Schema(tuple(inputs), (Tensor("y", ("B", "S", "K")),), (("width", int),))

    def reference(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        first, *others = (inputs[table][inputs[ids]].astype(np.float64) for table, ids in self.pairs)
        scale = inputs["scale"][inputs["ids"]][..., None] if self.int8 else 1
        return {"y": first * scale * inputs["gain"] + inputs["shift"] + sum(others)}

    def lower(self, b: Builder, inputs: Sequence[str]) -> Sequence[str]:
        given = dict(zip(self.inputs, inputs, strict=True))
        y, *others = (b.fp32(b("Gather", given[table], given[ids])) for table, ids in self.pairs)
        if self.int8:
            y = b("Mul", y, b("Unsqueeze", b("Gather", given["scale"], given["ids"]), [-1]))
        y = b("Mul", y, given["gain"])
        for term in (given["shift"], *others):
            y = b("Add", y, term)
        return [b.narrow(y)]


@dataclass(frozen=True)
class Positions(LoweredOp):
    """RoBERTa and its kin number their tokens this way. The padding is wherever an id is `padding`."""

    prefix: ClassVar[str] = "MixQPositions"
    spellings: ClassVar[Spellings] = {}
    schema: ClassVar[Schema] = Schema(
        (_IDS,), (Tensor("y", ("B", "S"), TensorProto.INT64),), (("padding", int), ("first", int))
    )

    def reference(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        real = inputs["ids"] != inputs["padding"]
        return {"y": real.cumsum(1) * real + inputs["first"]}

    def lower(self, b: Builder, inputs: Sequence[str]) -> Sequence[str]:
        padding, first = (b("Constant", value_int=Ref(name, int)) for name in self.options)
        real = b("Cast", b("Not", b("Equal", inputs[0], padding)), to=TensorProto.INT64)
        return [b("Add", b("Mul", b("CumSum", real, 1), real), first)]
