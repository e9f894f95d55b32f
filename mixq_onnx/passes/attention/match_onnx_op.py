"""This module matches ONNX's own Attention op."""

import math
from dataclasses import replace

import numpy as np
from onnx import NodeProto, helper

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.shapes.sizes import Dim
from mixq_onnx.graph.walk import attributes, opset_of
from mixq_onnx.passes.attention.axis_origins import Origins
from mixq_onnx.passes.attention.block import Arrangement, Block, Extent, Operands
from mixq_onnx.passes.attention.expression_reader import ExpressionReader
from mixq_onnx.passes.attention.expressions import BOOL, Band, Expression, Number, Term, counting, folded, size_of, step
from mixq_onnx.passes.attention.layouts import AXES, to_heads
from mixq_onnx.passes.attention.tracing import Operand, Tracer
from mixq_onnx.passes.attention.values import UNKNOWN_HEADS, dims_of, extent_of, float_type_of, type_of
from mixq_onnx.passes.base import Declined

_SHORT_MASKS_OPSET = 24


def onnx_op_block(editor: Editor, origins: Origins, node: NodeProto) -> Block:
    options = attributes(node)
    mask, past_key, past_value, lengths = [*node.input[3:], *[""] * 4][:4]
    dtype = float_type_of(editor, node.output[0])
    if (softcap := options.get("softcap", 0)) < 0:
        raise Declined("its softcap is negative")
    if any(editor.is_needed(name, []) for name in node.output[3:] if name):
        raise Declined("its scores or weights are also used elsewhere")
    if any(type_of(editor, name) != dtype for name in node.input[:3]):
        raise Declined("Q, K and V differ in type")
    arrangement: Arrangement = "heads" if len(dims_of(editor, node.input[0])) == 4 else "tokens"
    counts = options.get("q_num_heads"), options.get("kv_num_heads"), options.get("kv_num_heads")
    operands = [
        Operand(name, node, AXES[arrangement], _dims_by_head(editor, name, count))
        for name, count in zip(node.input, counts, strict=False)
    ]
    new = extent_of(*(operand.dims for operand in operands))
    extent = replace(new, keys=editor.shapes.sizes.symbol((node.output[0], "keys"))) if past_key else new
    tracer, scale = Tracer(editor, origins, new, editor.element_type(node.output[0])), options.get("scale")
    scale = 1 / math.sqrt(new.head_size) if scale is None else scale

    q, k, v = (to_heads(operand.name, arrangement, int(operand.dims[1]), new.head_size) for operand in operands)
    caches = [step("Concat", *filter(None, [past]), value, axis=2) for past, value in ((past_key, k), (past_value, v))]
    if past_key:
        by_head, by_token = Operands((q, *caches), int(operands[1].dims[1]), scale), None
    else:
        by_head, by_token = tracer.operands(operands, scale)

    queries, keys = size_of(q, 2), size_of(by_head.values[1], 2)
    hidden = Number(-np.inf, dtype)
    bias: Expression = _given_mask(editor, mask, extent, keys, hidden) if mask else Number(0, dtype)
    if lengths:
        length = step("Reshape", lengths, (-1, 1, 1, 1))
        valid = Term(step("Less", counting(keys), length), (extent.batch, 1, 1, extent.keys), BOOL)
        bias = folded("Where", valid, bias, hidden)
    rows: Expression = step("Unsqueeze", counting(queries), (1,))
    if lengths or past_key:
        rows = step("Add", rows, step("Sub", length, queries) if lengths else size_of(past_key, 2))
    dims = (extent.batch, 1, extent.queries, extent.keys) if lengths else (extent.queries, extent.keys)
    aligned = new.queries == new.keys and not lengths
    if options.get("is_causal"):
        seen = Term(step("LessOrEqual", counting(keys), rows), dims, BOOL, (True, False) if aligned else None)
        bias = folded("Where", seen, bias, hidden)
    for side, sign, comparison in (("left", -1, "GreaterOrEqual"), ("right", 1, "LessOrEqual")):
        if (size := options.get(f"{side}_window_size", -1)) >= 0:
            low, high = sorted([sign * size, -sign * math.inf])
            band = Band(low, high, True, False) if aligned and not past_key else None
            within = step(comparison, counting(keys), step("Add", rows, (sign * size,)))
            bias = folded("Where", Term(within, dims, BOOL, band=band), bias, hidden)
    return Block(
        node=node,
        dtype=dtype,
        extent=extent,
        by_head=by_head,
        by_token=by_token,
        bias=bias,
        softcap=softcap or None,
        key_roots=origins.of_axis(node.input[1], -2),
        results=tracer.results(node.output[0], arrangement),
        caches={name: cache for name, cache in zip(node.output[1:], caches, strict=False) if name},
    )


def _dims_by_head(editor: Editor, name: str, heads: int | None) -> tuple[Dim, ...]:
    dims = dims_of(editor, name)
    if len(dims) == 4:
        return dims
    if len(dims) != 3 or not heads or (size := editor.shapes.sizes.quotient(dims[2:], [heads])) is None:
        raise Declined(UNKNOWN_HEADS)
    return dims[0], heads, dims[1], size


def _given_mask(editor: Editor, name: str, extent: Extent, keys: Expression, hidden: Number) -> Expression:
    dims, dtype = dims_of(editor, name), type_of(editor, name)
    mask = ExpressionReader(editor, extent).read(name)
    if opset_of(editor.model.proto) >= _SHORT_MASKS_OPSET and dims[-1] != extent.keys:
        pads = step("Concat", (0,) * (2 * len(dims) - 1), step("Sub", keys, size_of(name, len(dims) - 1)), axis=0)
        padded = step("Pad", name, pads, Number(False, dtype) if dtype == BOOL else replace(hidden, dtype=dtype))
        mask = Term(padded, (*dims[:-1], extent.keys), dtype)
    if dtype == BOOL:
        return folded("Where", mask, replace(hidden, value=0), hidden)
    return mask if dtype == hidden.dtype else folded("Cast", mask, to=helper.np_dtype_to_tensor_dtype(hidden.dtype))
