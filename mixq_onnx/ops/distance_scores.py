"""The bias of disentangled attention, as in DeBERTa. Each query and each key scores its distance from the other:

    y[b,h,i,j] = fill                                                     where hidden[b,0,i,j] is not 0
    y[b,h,i,j] = q[b,i,h] . by_query[h, i-j] + k[b,j,h] . by_key[h, j-i]  elsewhere

qkv holds Q, K and V side by side. A table has a row for each distance from -reach to reach, and any greater distance
gets the row at that end.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from onnx import TensorProto

from mixq_onnx.ops.attention import split_heads
from mixq_onnx.ops.builder import Builder, Ref
from mixq_onnx.ops.lowered import LoweredOp
from mixq_onnx.ops.op import Spellings
from mixq_onnx.ops.schema import Schema, Tensor

HEAD_SIZES = (32, 64, 96, 128)
"""Those that the kernel takes."""


@dataclass(frozen=True)
class DistanceScores(LoweredOp):
    prefix: ClassVar[str] = "MixQDistanceScores"
    spellings: ClassVar[Spellings] = {}

    @property
    def schema(self) -> Schema:
        tables = (Tensor(name, ("H", "2*reach+1", "D"), stored=True) for name in ("by_query", "by_key"))
        return Schema(
            (Tensor("qkv", ("B", "S", "3*H*D")), Tensor("hidden", ("B", 1, "S", "S"), TensorProto.INT8), *tables),
            (Tensor("y", ("B", "H", "S", "S")),),
            (("heads", int), ("head_size", int), ("reach", int), ("fill", float)),
        )

    def fixed_sizes(self, options: Mapping[str, Any]) -> dict[str, int]:
        heads, size = options["heads"], options["head_size"]
        return {"H": heads, "D": size, "3*H*D": 3 * heads * size, "2*reach+1": 2 * options["reach"] + 1}

    def reference(self, inputs: Mapping[str, Any]) -> dict[str, np.ndarray]:
        q, k, _ = split_heads(inputs["qkv"].astype(np.float64), {**inputs, "kv_heads": inputs["heads"]})
        places, reach = np.arange(q.shape[2]), inputs["reach"]
        rows = np.clip(places[:, None] - places, -reach, reach) + reach
        of_queries, of_keys = (
            np.take_along_axis(x @ inputs[table].astype(np.float64).swapaxes(1, 2), rows[None, None], -1)
            for x, table in ((q, "by_query"), (k, "by_key"))
        )
        return {"y": np.where(inputs["hidden"], inputs["fill"], of_queries + of_keys.swapaxes(2, 3))}

    def lower(self, b: Builder, inputs: Sequence[str]) -> Sequence[str]:
        qkv, hidden, *tables = inputs
        heads, size, reach = (b("Constant", value_int=Ref(name, int)) for name in ("heads", "head_size", "reach"))
        shape = b("Concat", [0, 0, 3], b("Unsqueeze", heads, [0]), b("Unsqueeze", size, [0]), axis=0)
        parts = b("Transpose", b("Reshape", b.fp32(qkv), shape), perm=[2, 0, 3, 1, 4])
        places = b("Range", 0, b("Gather", b("Shape", qkv), 1), 1)
        distances = b("Sub", b("Unsqueeze", places, [1]), places)
        rows = b("Add", b("Min", b("Max", distances, b("Neg", reach)), reach), reach)
        scores = []
        for part, table in enumerate(tables):
            products = b("MatMul", b("Gather", parts, part), b("Transpose", b.fp32(table), perm=[0, 2, 1]))
            leading = b("Concat", b("Slice", b("Shape", products), [0], [2]), [1, 1], axis=0)
            scores.append(b("GatherElements", products, b("Expand", rows, leading), axis=3))
        total = b("Add", scores[0], b("Transpose", scores[1], perm=[0, 1, 3, 2]))
        fill = b("Constant", value_float=Ref("fill", float))
        return [b.narrow(b("Where", b("Cast", hidden, to=TensorProto.BOOL), fill, total))]
