"""This module proves what a bias amounts to, by bounding it for every value that each of its terms can take."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import NamedTuple

import ml_dtypes
import numpy as np
from onnx import TensorProto

from mixq_onnx.ops.window import HIDDEN, Window
from mixq_onnx.passes.attention.block import Block, Unproved
from mixq_onnx.passes.attention.expressions import Expression, Number, Step, Term, step, substituted, terms
from mixq_onnx.passes.attention.intervals import SCORES, SWALLOWING, ZERO, Range, bounds
from mixq_onnx.passes.attention.mask_inputs import Flags, MaskInputs, PaddingMask
from mixq_onnx.passes.attention.windows import window_of
from mixq_onnx.passes.base import Declined


@dataclass(frozen=True)
class Mask:
    bias: Expression | None = None
    """Of rank 4."""
    causal: bool = False
    padding: PaddingMask | None = None
    """The input whose padding the bias hides, if it does nothing else but add `shared`."""
    real: Expression | None = None
    """With `padding`: [B,Sk] in int32, 1 at the real tokens."""
    doubt: Unproved | None = None
    """Why the keys that it hides don't count as padding."""
    window: Window | None = None
    """If there is one, the rest is about the keys within it."""
    is_by_query: bool = False
    """Whether the bias may differ from one query to the next."""
    shared: Expression | None = None
    """With `padding`: the bias [1,H|1,S,S] that real keys get in every sequence, if it isn't 0."""

    @property
    def counts_positions(self) -> bool:
        """Whether it would change if padding were taken from before or between the tokens."""
        return bool(self.shared or (self.window and self.window.counts_positions))


class _Case(NamedTuple):
    """A case is one kind of key that a query may meet."""

    values: dict[Term, Range]
    is_later: bool
    is_padding: bool


def mask_of(block: Block, inputs: MaskInputs, *, sees_a_real_key: bool, any_window: bool = False) -> Mask:
    """Return the least that a node needs in order to equal the block, or decline the block.

    Only a block by token is searched for a window, unless `any_window` is set.
    """
    mask = _without_window(block, inputs, sees_a_real_key=sees_a_real_key)
    if mask.is_by_query and (block.by_token or any_window) and (found := window_of(block.bias, inputs)):
        window, row = found
        within = _without_window(replace(block, bias=row, spelling=None), inputs, sees_a_real_key=False)
        return replace(within, window=window)
    if mask.is_by_query and block.by_token and not block.spelling:
        with suppress(Unproved):
            return _with_shared_bias(mask, block, inputs)
    return mask


def _with_shared_bias(mask: Mask, block: Block, inputs: MaskInputs) -> Mask:
    """Add to a mask what is known if it hides padding, and is otherwise the same for all sequences."""
    extent, found = block.extent, set(terms(block.bias))
    by_query = {term for term in found if set(term.dims[-3:-1]) - {1}}
    is_shared = all(term.dims[:-3] in ((), (1,)) for term in by_query)
    is_square = any(term.dims[-2:] == (extent.queries, extent.keys) for term in by_query)
    if not is_shared or not is_square or len(found - by_query) != 1:
        return mask
    (term,) = found - by_query
    row = substituted(block.bias, lambda other: other if other == term else Number(0, other.dtype))
    if not (flags := _flags(row, term, block, inputs)):
        return mask
    real, padding = (
        Range.of(*np.ravel([bounds(block.bias, case | {term: Range.of(flag)}) for case in inputs.cases(by_query)]))
        for flag in (flags.if_real, flags.if_padding)
    )
    if not padding.high - real.low <= HIDDEN / 2:
        return mask
    shared = substituted(block.bias, lambda other: Number(flags.if_real, term.dtype) if other == term else other)
    return replace(mask, padding=flags.mask, real=_real(flags), shared=_as_input(shared, block))


def _without_window(block: Block, inputs: MaskInputs, *, sees_a_real_key: bool) -> Mask:
    """Return the block's mask as a bias and a causal triangle.

    A query that sees no key spreads its weight over all of them, later ones too, unless they are hidden by -inf.
    `sees_a_real_key` says that no query whose result matters is left so by padding.
    """
    triangles = {term: term.triangle for term in terms(block.bias) if term.triangle}
    others = set(terms(block.bias)) - set(triangles)
    is_one_row = len(others) <= 1 and not any(set(term.dims[-3:-1]) - {1} for term in others)
    row = substituted(block.bias, lambda term: Number(term.triangle[0], term.dtype) if term.triangle else term)
    flags, doubt = None, None
    try:
        flags = _flags(row, next(iter(others)), block, inputs) if others and is_one_row else None
    except Unproved as unproved:
        doubt = unproved

    trusted = flags if sees_a_real_key else None
    if trusted:
        keys = [
            ({trusted.term: Range.of(trusted.if_real)}, False),
            ({trusted.term: Range.of(trusted.if_padding)}, True),
        ]
    else:
        keys = [(values, False) for values in inputs.cases(others)]
    cases = [
        _Case(values | {term: Range.of(sides[is_later]) for term, sides in triangles.items()}, is_later, is_padding)
        for values, is_padding in keys
        for is_later in {False, bool(triangles)}
    ]
    if block.spelling and not _has_same_weights(block, cases):
        hint = ", and padding may leave a query no other key (--right-padded rules that out)" if flags else ""
        raise Declined(f"it replaces scores by a finite value, for which no bias can stand in{hint}")

    levels = [bounds(block.bias, case.values) for case in cases]
    floor = _floor(cases, levels)
    later = [level.high for case, level in zip(cases, levels, strict=True) if case.is_later]
    if not is_one_row or not all(level == -math.inf or level - floor.low <= HIDDEN for level in later):
        return Mask(_as_input(block.bias, block), doubt=doubt, is_by_query=True)
    if not others and bounds(row, {}) == ZERO:
        return Mask(causal=bool(triangles))
    return Mask(_as_input(row, block), bool(triangles), flags and flags.mask, flags and _real(flags), doubt)


def lengths_of(real: Expression) -> Expression:
    return step("ReduceSum", real, (1,), keepdims=0)


def _flags(row: Expression, term: Term, block: Block, inputs: MaskInputs) -> Flags | None:
    batch = term.dims[0] if len(term.dims) == 4 else 1
    if (batch == 1) != (block.extent.batch == 1) or (term.dims[-1:] in ((), (1,))) != (block.extent.keys == 1):
        return None
    return inputs.flags(row, term, block.key_roots) if term.dims else None


def _real(flags: Flags) -> Expression:
    nonzero = step("Cast", flags.term, to=TensorProto.BOOL)
    real = nonzero if flags.if_real else step("Not", nonzero)
    return step("Flatten", step("Cast", real, to=TensorProto.INT32), axis=-1)


def _floor(cases: list[_Case], levels: list[Range]) -> Range:
    """Return the least that the best key of a query can come to. Every query has a key that is not a later one."""
    pairs = zip(cases, levels, strict=True)
    return Range.of(min(level.low for case, level in pairs if not case.is_later and not case.is_padding))


def _has_same_weights(block: Block, cases: list[_Case]) -> bool:
    """Return whether adding the bias gives the weights that the graph gets by replacing or clamping scores.

    It does if any two kinds of key that can have weight keep their distance, or stay far apart in the same order.
    """
    assert block.spelling
    result, product = block.spelling.result, block.spelling.product
    given = [case.values | {product: SCORES} for case in cases]
    spelled = [bounds(result, values) for values in given]
    fused = [_with_score(bounds(block.bias, case.values), block) for case in cases]
    floors = _floor(cases, spelled), _floor(cases, fused)
    weighty = [
        (pair, _keeps_score(result, product, values))
        for values, *pair in zip(given, spelled, fused, strict=True)
        if not all(side.high == -math.inf or side.is_far_below(floor) for side, floor in zip(pair, floors, strict=True))
    ]
    for (one, one_is_kept), (other, other_is_kept) in combinations_with_replacement(weighty, 2):
        sides = list(zip(one, other, strict=True))
        if not (
            all(first.is_far_below(second) for first, second in sides)
            or all(second.is_far_below(first) for first, second in sides)
            or all(first == second and first.is_point for first, second in sides)
            or (one_is_kept and other_is_kept)
        ):
            return False
    return True


def _keeps_score(result: Expression, product: Term, values: dict[Term, Range]) -> bool:
    """Return whether no Where replaces the score and no Max clamps it, for these values of the terms."""
    while isinstance(result, Step):
        place = next(index for index, operand in enumerate(result.inputs) if product in terms(operand))
        ranges = [bounds(operand, values) for operand in result.inputs]
        if result.op == "Where" and ranges[0] != Range.of(place == 1):
            return False
        if result.op == "Max" and ranges[place].low < ranges[1 - place].high:
            return False
        result = result.inputs[place]
    return True


def _with_score(bias: Range, block: Block) -> Range:
    """The lowest fp16 number counts as swallowing the score, since that type has no better one."""
    assert block.spelling
    if bias.high <= max(SWALLOWING, float(ml_dtypes.finfo(block.dtype).min)):
        return bias
    return Range(bias.low + SCORES.low * block.spelling.scale, bias.high + SCORES.high * block.spelling.scale)


def _as_input(bias: Expression, block: Block) -> Expression:
    shapes, extent = [term.dims for term in terms(bias)], block.extent
    if any(len(dims) > 4 for dims in shapes):
        raise Declined("its mask has more than four axes")
    if extent.keys != 1 and all(dims[-1:] in ((), (1,)) for dims in shapes):
        raise Declined("its mask is the same for all keys")
    return bias if any(len(dims) == 4 for dims in shapes) else step("Expand", bias, (1, 1, 1, 1))
