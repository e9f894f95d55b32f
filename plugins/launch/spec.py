"""What every MixQ node has: an op and a float type."""

from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper

from mixq_onnx.support.errors import MixQError

_TYPES: dict[int, str] = {
    TensorProto.FLOAT16: "FLOAT16",
    TensorProto.BFLOAT16: "BFLOAT16",
    TensorProto.FLOAT: "FLOAT32",
}


@dataclass(frozen=True)
class Spec:
    op_type: str
    dtype: int
    """ONNX's number for it."""

    def __post_init__(self) -> None:
        if self.dtype not in _TYPES:
            raise MixQError(f"a {self.op_type} takes fp16, bf16 or fp32, not ONNX type {self.dtype}")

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
