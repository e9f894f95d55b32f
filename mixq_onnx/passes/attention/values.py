"""This module answers the matchers' questions about a value, or declines the block."""

import numpy as np

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import FLOATS, dtype_of
from mixq_onnx.graph.shapes.sizes import Dim
from mixq_onnx.ops.attention import LARGEST_HEAD
from mixq_onnx.passes.attention.block import Extent
from mixq_onnx.passes.base import Declined

UNKNOWN_HEADS = "the graph doesn't fix the number or the size of its heads"


def dims_of(editor: Editor, name: str) -> tuple[Dim, ...]:
    if editor.shapes.rank(name) is None:
        raise Declined("the graph doesn't give the rank of an operand or of the mask")
    return editor.shapes[name].dims


def type_of(editor: Editor, name: str) -> np.dtype:
    if not editor.element_type(name):
        raise Declined("the graph doesn't give the type of an operand or of the mask")
    return dtype_of(editor.element_type(name))


def float_type_of(editor: Editor, name: str) -> np.dtype:
    dtype = type_of(editor, name)
    if editor.element_type(name) not in FLOATS:
        raise Declined(f"it computes in {dtype}, not in fp16, bf16 or fp32")
    return dtype


def extent_of(q: tuple[Dim, ...], k: tuple[Dim, ...], v: tuple[Dim, ...]) -> Extent:
    """Return the extent of a block whose Q, K and V have these shapes [B,H,S,D]."""
    batch, heads, queries, head_size = q
    if not isinstance(heads, int) or not isinstance(head_size, int) or isinstance(k[1], str) or isinstance(v[1], str):
        raise Declined(UNKNOWN_HEADS)
    if head_size > LARGEST_HEAD:
        raise Declined(f"its heads have {head_size} columns, and the kernels take at most {LARGEST_HEAD}")
    if v[3] != head_size:
        raise Declined("the heads of V differ in size from those of Q")
    if len({dims[0] == 1 for dims in (q, k, v)}) > 1 or not k[1] or not v[1] or heads % k[1] or heads % v[1]:
        raise Declined("Q, K and V are broadcast against each other")
    return Extent(batch, heads, queries, k[2], head_size)
