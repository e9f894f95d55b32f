"""The sizes of one step of generating, as GroupQueryAttention takes them. They all follow from the mask."""

from onnx import TensorProto

from mixq_onnx.passes.attention.expressions import Expression, step


def lengths(mask: str) -> Expression:
    """Return [B]: each sequence's tokens after this step."""
    return step("ReduceSum", step("Cast", mask, to=TensorProto.INT64), (1,), keepdims=0)


def last_positions(mask: str) -> Expression:
    return step("Cast", step("Sub", lengths(mask), (1,)), to=TensorProto.INT32)


def total_length(mask: str) -> Expression:
    return step("Cast", step("Squeeze", step("Gather", step("Shape", mask), (1,))), to=TensorProto.INT32)
