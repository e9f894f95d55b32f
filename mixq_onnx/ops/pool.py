"""The op that makes one row of each sequence: from x [B,S,K], and for most kinds a mask [B,S], to y [B,K].

Mean           the mean of x's rows
WeightedMean   sum(mask * x) / max(sum(mask), least)
MaskedMean     the same, but every row whose mask isn't 0 is summed just once
Token          the row at `place`, which may count from the end
First, Last    the first or the last row at which the mask is largest
Counted        the row at sum(mask) - 1

Of the rows that have no weight, none is read. So they may hold anything.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from onnx import TensorProto

from mixq_onnx.ops.builder import Builder, Ref
from mixq_onnx.ops.op import Spellings
from mixq_onnx.ops.results import RESULTS, WideningOp
from mixq_onnx.ops.schema import Schema, Tensor

KINDS = "mean", "weighted_mean", "masked_mean", "token", "first", "last", "counted"


@dataclass(frozen=True)
class Pool(WideningOp):
    kind: str

    prefix: ClassVar[str] = "MixQPool"
    spellings: ClassVar[Spellings] = {
        "kind": {kind: kind.title().replace("_", "") for kind in KINDS},
        "results": RESULTS,
    }

    @property
    def averages(self) -> bool:
        return self.kind.endswith("mean")

    @property
    def has_mask(self) -> bool:
        return self.kind not in ("mean", "token")

    @property
    def schema(self) -> Schema:
        inputs = Tensor("x", ("B", "S", "K")), Tensor("mask", ("B", "S"), TensorProto.INT64)
        options: list[tuple[str, type[int] | type[float]]] = [("width", int)]
        options += [("place", int)] if self.kind == "token" else []
        options += [("least", float)] if self.averages and self.has_mask else []
        return Schema(inputs[: 1 + self.has_mask], self._results_of(("B", "K")), tuple(options))

    def reference(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        x = inputs["x"].astype(np.float64)
        mask = inputs["mask"] if self.has_mask else np.ones(x.shape[:2], np.int64)
        if self.averages:
            weights = (mask != 0 if self.kind == "masked_mean" else mask)[..., None]
            count = np.maximum(mask.sum(1, keepdims=True), inputs["least"] if self.has_mask else 0)
            return self._as_arrays((np.where(weights, x, 0) * weights).sum(1) / count)
        places = {"first": mask.argmax(1), "last": -1 - mask[:, ::-1].argmax(1), "counted": mask.sum(1) - 1}
        return self._as_arrays(x[np.arange(len(x)), places[self.kind] if self.has_mask else inputs["place"]])

    def lower(self, b: Builder, inputs: Sequence[str]) -> Sequence[str]:
        x, mask = b.fp32(inputs[0]), inputs[-1]
        if self.kind == "mean":
            y = b.reduce("ReduceMean", x, 1, keepdims=False)
        elif self.kind == "token":
            y = b("Gather", x, b("Constant", value_int=Ref("place", int)), axis=1)
        elif self.averages:
            weights = b("Unsqueeze", b.fp32(mask), [2])
            terms = x if self.kind == "masked_mean" else b("Mul", x, weights)
            total = b("ReduceSum", b("Where", b("Equal", weights, 0.0), 0.0, terms), [1], keepdims=0)
            least = b("Constant", value_float=Ref("least", float))
            y = b("Div", total, b("Max", b("ReduceSum", weights, [1], keepdims=0), least))
        else:
            y = b("GatherND", x, self._places(b, mask), batch_dims=1)
        return self._as_values(b, y)

    def _places(self, b: Builder, mask: str) -> str:
        """Return each sequence's row, as [B,1]."""
        if self.kind != "counted":
            return b("ArgMax", b.fp32(mask), axis=1, select_last_index=int(self.kind == "last"))
        place = b("Sub", b("ReduceSum", mask, [1]), 1)
        return b("Where", b("Less", place, 0), b("Add", place, b("Gather", b("Shape", mask), 1)), place)
