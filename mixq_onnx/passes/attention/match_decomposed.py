"""This module matches attention in standard ops: a MatMul, scales and masks, a Softmax, and another MatMul."""

from dataclasses import replace
from functools import partial

import ml_dtypes
from onnx import NodeProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.shapes.sizes import Dim
from mixq_onnx.graph.walk import RESHAPES, attributes, is_op
from mixq_onnx.ops.window import HIDDEN
from mixq_onnx.passes.attention.axis_origins import Origins
from mixq_onnx.passes.attention.block import Arrangement, Block, Extent, Spelling
from mixq_onnx.passes.attention.chains import Chain, sinks_by_head, without_sinks
from mixq_onnx.passes.attention.empty_rows import with_guard
from mixq_onnx.passes.attention.expression_reader import ExpressionReader
from mixq_onnx.passes.attention.expressions import Expression, Number, Term, folded, substituted
from mixq_onnx.passes.attention.intervals import SWALLOWING
from mixq_onnx.passes.attention.layouts import AXES, split_batch
from mixq_onnx.passes.attention.mask_inputs import MaskInputs
from mixq_onnx.passes.attention.tracing import Operand, Tracer
from mixq_onnx.passes.attention.values import UNKNOWN_HEADS, dims_of, extent_of, float_type_of, type_of
from mixq_onnx.passes.base import Declined

_RESHAPED = "its scores change shape between the two products"


def decomposed_block(editor: Editor, origins: Origins, chain: Chain) -> Block:
    softmax, last = chain.weights[0], chain.weights[-1]
    _check_chain(editor, chain)
    chain, sinks = without_sinks(editor, chain)
    dtype = float_type_of(editor, last.output[0])
    arrangement, operands = _operands(editor, chain)
    extent = extent_of(*(operand.dims for operand in operands))
    reader = ExpressionReader(editor, extent)
    _check_weights(editor, chain, reader)
    _check_scores(editor, chain.scores[-2], extent)
    scale, softcap, bias, spelling = _scale_and_bias(editor, chain, reader, extent)
    if type_of(editor, softmax.input[0]) != dtype:
        bias = folded("Cast", bias, to=editor.element_type(last.output[0]))
    y = last.output[0]
    if arrangement == "heads" and not spelling:
        y, bias = with_guard(editor, reader, MaskInputs(editor, origins), last, bias)
    tracer = Tracer(editor, origins, extent, editor.element_type(last.output[0]))
    by_head, by_token = tracer.operands(operands, scale)
    results = tracer.results(y, arrangement)
    return Block(
        node=softmax,
        dtype=dtype,
        extent=extent,
        by_head=by_head,
        by_token=by_token,
        bias=bias,
        softcap=softcap,
        sinks=None if sinks is None else sinks_by_head(sinks, extent.heads),
        spelling=spelling,
        key_roots=origins.of_axis(operands[1].name, -1),
        results=results,
    )


def _reshapes(chain: Chain) -> list[NodeProto]:
    return [node for node in (*chain.scores, *chain.weights) if is_op(node, *RESHAPES)]


def _check_chain(editor: Editor, chain: Chain) -> None:
    nodes, softmax, last = (*chain.scores, *chain.weights[1:]), chain.weights[0], chain.weights[-1]
    if any(is_op(node, "Einsum") for node in nodes):
        raise Declined("it multiplies with Einsum")
    if len({editor.flow.scope[node.output[0]] for node in nodes}) > 1:
        raise Declined("part of it lies in a subgraph")
    if last.input[0] != nodes[-2].output[0]:
        raise Declined("its weights are the second operand of the product with V")
    if not editor.shapes.is_last_axis(attributes(softmax).get("axis", -1), softmax.input[0]):
        raise Declined("its Softmax isn't over the last axis")
    reshapes, shapes = _reshapes(chain), editor.shapes
    keep_rows = all(shapes[node.input[0]].dims[-2:] == shapes[node.output[0]].dims[-2:] for node in reshapes)
    if reshapes and not (keep_rows and shapes[nodes[0].output[0]].dims[:-2] == shapes[last.input[0]].dims[:-2]):
        raise Declined(_RESHAPED)


def _operands(editor: Editor, chain: Chain) -> tuple[Arrangement, list[Operand]]:
    """Products of rank 3 have one head, unless the scores are also seen with four axes."""
    first, last = chain.scores[0], chain.weights[-1]
    q, k, v = (dims_of(editor, name) for name in (*first.input, last.input[1]))
    if {len(q), len(k), len(v)} not in ({3}, {4}):
        raise Declined("Q, K and V don't all have three or all have four axes")
    arrangement: Arrangement = "heads" if len(q) == 4 else "batched"
    shapes = [q, (*k[:-2], k[-1], k[-2]), v]
    if arrangement == "batched":
        seen = (editor.shapes[node.output[0]].dims for node in _reshapes(chain))
        heads = next((dims[1] for dims in seen if len(dims) == 4), 1)
        shapes = [(_batch(editor, dims[0], heads), heads, *dims[1:]) for dims in shapes]
    axes = AXES[arrangement]
    return arrangement, [
        Operand(first.input[0], first, axes, shapes[0]),
        Operand(first.input[1], first, (*axes[:-2], "d", "s"), shapes[1]),
        Operand(last.input[1], last, axes, shapes[2]),
    ]


def _batch(editor: Editor, both: Dim, heads: Dim) -> Dim:
    if (batch := editor.shapes.sizes.quotient([both], [heads])) is None:
        raise Declined(UNKNOWN_HEADS)
    return batch


def _check_scores(editor: Editor, last: NodeProto, extent: Extent) -> None:
    """A mask may be broadcast over the scores, but the ops can't broadcast the scores over a mask."""
    dims = dims_of(editor, last.output[0])
    leading = (
        (extent.batch, extent.heads) if len(dims) == 4 else (editor.shapes.sizes.product([extent.batch, extent.heads]),)
    )
    if len(dims) > 4:
        raise Declined("its mask has more than four axes")
    if any(own == 1 != dim for own, dim in zip((*leading, extent.queries, extent.keys), dims, strict=False)):
        raise Declined("its mask is larger than its scores")


def _check_weights(editor: Editor, chain: Chain, reader: ExpressionReader) -> None:
    """The ops give zeros to a query that sees no key, as IsNaN and Where do."""
    inner = [*chain.scores, *chain.weights, *chain.aside]
    for before, node in zip(chain.weights, chain.weights[1:-1], strict=False):
        guard = editor.made_by(node.input[0], node, "IsNaN") if is_op(node, "Where") else None
        if guard and guard.input[0] == node.input[2] == before.output[0] and reader.number(node.input[1]) == 0:
            inner.append(guard)
        elif not _passes_on(editor, reader, node):
            raise Declined(f"a {node.op_type} stands between its Softmax and V")
    made = {name for node in inner for name in node.output if name} - set(chain.weights[-1].output)
    if any(editor.is_needed(name, inner) for name in made):
        raise Declined("its scores or weights are also used elsewhere")


def _passes_on(editor: Editor, reader: ExpressionReader, node: NodeProto) -> bool:
    if is_op(node, "Cast", "CastLike"):
        return type_of(editor, node.output[0]).name in ("float16", "bfloat16", "float32", "float64")
    if is_op(node, "Dropout"):
        return all(reader.number(name) == 0 for name in node.input[2:] if name)
    return is_op(node, "Identity", *RESHAPES)


def _scale_and_bias(
    editor: Editor, chain: Chain, reader: ExpressionReader, extent: Extent
) -> tuple[float, float | None, Expression, Spelling | None]:
    """Return the scale, any soft cap, and the bias, which is what the nodes make of scores that are zero."""
    scores, scale, is_exact = chain.scores[0].output[0], 1.0, True
    product = Term(scores, (), type_of(editor, scores))
    bias: Expression = Number(0, product.dtype)
    spelled: Expression = product
    before_tanh = None
    for node in chain.scores[1:-1]:
        op, dtype, place = node.op_type, type_of(editor, node.output[0]), list(node.input).index(scores)
        refusal = Declined(f"a {op} stands between Q.K and its Softmax")
        if _passes_on(editor, reader, node):
            if dtype != type_of(editor, scores):
                bias, spelled = (folded("Cast", x, to=editor.element_type(node.output[0])) for x in (bias, spelled))
        elif is_op(node, "Tanh") and before_tanh is None and bias == Number(0, dtype):
            before_tanh, scale = scale, 1.0
            spelled = product = Term(node.output[0], (), dtype)
        elif is_op(node, "Add", "Sub", "Mul", "Div", "Max", "Where") and list(node.input).count(scores) == 1:
            lift = partial(_lifted, editor, extent) if _has_batched_heads(editor, node, extent) else lambda term: term
            others = [substituted(reader.read(name), lift) for name in node.input if name != scores]
            number = others[-1].value if isinstance(others[-1], Number) else float("nan")
            spelled = folded(op, *others[:place], spelled, *others[place:])
            swallowing = max(SWALLOWING, float(ml_dtypes.finfo(dtype).min))
            is_exact &= op not in ("Where", "Max") or number <= swallowing
            if op in ("Mul", "Div") and number > 0 and (op == "Mul" or not place):
                scale *= number if op == "Mul" else 1 / number
            elif op == "Where" and place and number <= HIDDEN:
                # Only a bias that swallows the score can stand in for the number that replaces it.
                others[-1] = Number(min(number, swallowing), dtype)
            elif not (op == "Add" or (op == "Sub" and not place) or (op == "Max" and number <= HIDDEN)):
                raise refusal
            place = place if op == "Where" else 0
            bias = folded(op, *others[:place], bias, *others[place:])
        else:
            raise refusal
        scores = node.output[0]
    spelling = None if is_exact else Spelling(spelled, product, scale)
    return (scale, None, bias, spelling) if before_tanh is None else (before_tanh * scale, scale, bias, spelling)


def _has_batched_heads(editor: Editor, node: NodeProto, extent: Extent) -> bool:
    """Return whether the node works on [B*H,Sq,Sk], and not on [B,H,Sq,Sk]."""
    dims = dims_of(editor, node.output[0])
    if len(dims) not in (3, 4) or (len(dims) == 4 and dims[1] != extent.heads):
        raise Declined(_RESHAPED)
    return len(dims) == 3


def _lifted(editor: Editor, extent: Extent, term: Term) -> Term:
    if len(term.dims) != 3 or term.dims[0] == 1:
        return term
    rows, heads = term.dims[0], extent.heads
    may_broadcast = isinstance(rows, str) and rows != editor.shapes.sizes.product([extent.batch, heads])
    source = split_batch(term.source, heads, may_broadcast=may_broadcast)
    return replace(term, source=source, dims=(rows, heads, *term.dims[1:]))
