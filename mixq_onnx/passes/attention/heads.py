"""This module proves that Q, K and V are projections of the same tokens, with at most a norm and RoPE on Q and K."""

from collections.abc import Sequence

import numpy as np

from mixq_onnx.graph.model import dtype_of
from mixq_onnx.ops.heads import kernels_take, pairing
from mixq_onnx.passes.attention.block import Norm, Rope, Stream
from mixq_onnx.passes.attention.expressions import Expression, step
from mixq_onnx.passes.attention.head_terms import NONE, Source, TermReader, is_plain
from mixq_onnx.passes.attention.layouts import Layout
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.patterns import View

_NOT_ROPE = "what it does to the heads of Q and K is not RoPE"


def projections_behind(view: View, operands: Sequence[tuple[str, Layout]]) -> tuple[list[Stream], Rope | None]:
    """Return the projections of the block's tokens, as one stream or two, and the RoPE that their heads then get.

    The view's width is the size of a head, and its precision the block's type.
    """
    reader = TermReader(view)
    q, k, v = (_by_head(reader, name, layout, view.width) for name, layout in operands)
    (q, rope), (k, rope_of_keys) = (_before_rope(reader, view, heads) for heads in (q, k))
    if rope != rope_of_keys:
        raise Declined("Q and K are not turned by the same tables")
    if not all(map(is_plain, (q, k, v))):
        raise Declined(_NOT_ROPE)
    sources = [reader.sources[heads["source"].flat[0]] for heads in (q, k, v)]
    later = [source.then for source in sources if source.then]
    streams = [_stream(view, each, (q, k, v)) for each in (sources, later) if len(each) == len(sources)]
    if (later and len(streams) < 2) or len({each.norm and each.norm.epsilon for each in streams}) > 1:
        raise Declined("its two streams are not joined, or not normed, in the same way")
    if (later or streams[0].norm or rope) and not kernels_take(view.width, rope.size if rope else 0):
        raise Declined("the kernels need a multiple of 8 columns in a head, and of 16 in RoPE")
    return streams, rope


def _stream(view: View, sources: Sequence[Source], qkv: Sequence[np.ndarray]) -> Stream:
    """Return the three projections, or the one that holds them side by side, with the norm of their heads."""
    names, columns = tuple(source.name for source in sources), [heads["column"][..., 0].ravel() for heads in qkv]
    if len(set(names)) == 1:
        names, columns = names[:1], [np.concatenate(columns)]
    for name, used in zip(names, columns, strict=True):
        if not np.array_equal(used, np.arange(view.editor.shapes.width(name) or 0)):
            raise Declined("its heads don't lie in their projections one after the other")
        if view.editor.element_type(name) != view.precision:
            raise Declined("its projections have another type than its result")
    return Stream(names, _norm(view, sources, len(qkv[0]), len(qkv[1])))


def _by_head(reader: TermReader, name: str, layout: Layout, size: int) -> np.ndarray:
    """Return an operand's terms as [heads, size, 2], if the block takes the same axes for batch and tokens."""
    terms = reader.read(name)
    roles = ["".join(factor.role for factor in axis) for axis in layout.axes]
    others = "".join(role for axis, role in enumerate(roles) if axis not in terms.tokens)
    batch, tokens = (roles[axis] for axis in terms.tokens)
    if batch not in ("b", "") or tokens not in ("s", "") or others not in ("hd", "d"):
        raise Declined("its heads don't lie in their projections one after the other")
    return terms.array.reshape(-1, size, 2)


def _before_rope(reader: TermReader, view: View, heads: np.ndarray) -> tuple[np.ndarray, Rope | None]:
    """Return the heads without RoPE, and RoPE itself if they have it."""
    size = int(np.count_nonzero(heads["sign"][0, :, 1]))
    if not size:
        return heads, None
    turned = heads[:, :size]
    own_is_second = turned["column"][..., 1] % view.width == np.arange(size)
    own, crossed = (np.where(own_is_second, turned[..., 1 - place], turned[..., place]) for place in (0, 1))
    for interleaved in (False, True) if not size % 2 else ():
        partners, signs = pairing(size, interleaved)
        has_partners = all((crossed[field] == own[field][:, partners]).all() for field in ("source", "column"))
        if has_partners and (crossed["sign"] == signs).all():
            plain = heads.copy()
            plain[:, :size, 0] = own
            plain["sign"][:, :size, 1], plain["table"][:, :size] = 0, NONE
            return plain, Rope(_table(reader, view, own), _table(reader, view, crossed), size, interleaved)
    raise Declined(_NOT_ROPE)


def _table(reader: TermReader, view: View, terms: np.ndarray) -> Expression:
    """Return the table [B|1,S,R] by which these terms [heads, R] are multiplied, in the block's type."""
    place, entries = int(terms["table"][0, 0]), terms["entry"][0]
    if place == NONE or (terms["table"] != place).any() or (terms["entry"] != entries).any():
        raise Declined(_NOT_ROPE)
    table, width, element_type = reader.tables[place]
    if not np.array_equal(entries, np.arange(width)):
        table = step("Gather", table, tuple(map(int, entries)), axis=2)
    return table if element_type == view.precision else step("Cast", table, to=view.precision)


def _norm(view: View, sources: Sequence[Source], heads: int, kv_heads: int) -> Norm | None:
    q, k, v = sources
    if q.epsilon != k.epsilon or v.gamma:
        raise Declined("Q and K don't have the same kind of norm, or V has one")
    if q.epsilon is None:
        return None
    assert view.precision
    with np.errstate(over="ignore"):
        gamma = np.array([q.gamma] * heads + [k.gamma] * kv_heads).astype(dtype_of(view.precision))
    if not np.isfinite(gamma).all():
        raise Declined(f"the scale of its heads' norm is not finite in {gamma.dtype}")
    return Norm(gamma, q.epsilon)
