"""What every MixQ node has: an op and a float type."""

from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar, cast

import numpy as np
from onnx import TensorProto, helper

from mixq_onnx.ops import Op, known_op
from mixq_onnx.support.errors import MixQError

OpType = TypeVar("OpType", bound=Op)

_TYPES: dict[int, str] = {
    TensorProto.FLOAT16: "FLOAT16",
    TensorProto.BFLOAT16: "BFLOAT16",
    TensorProto.FLOAT: "FLOAT32",
}


@dataclass(frozen=True)
class Spec(Generic[OpType]):
    op_type: str
    dtype: int
    """ONNX's number for it."""

    def __post_init__(self) -> None:
        if self.dtype not in _TYPES:
            raise MixQError(f"a {self.op_type} takes fp16, bf16 or fp32, not ONNX type {self.dtype}")

    @cached_property
    def op(self) -> OpType:
        return cast(OpType, known_op(self.op_type))

    @property
    def type_name(self) -> str:
        """In common.cuh."""
        return _TYPES[self.dtype]

    @property
    def numpy_type(self) -> np.dtype:
        return helper.tensor_dtype_to_np_dtype(self.dtype)

    @property
    def item_bytes(self) -> int:
        return 4 if self.dtype == TensorProto.FLOAT else 2
