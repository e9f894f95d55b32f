"""This module proves that a bias is one row for the keys in a window around each query, and one number elsewhere."""

import math
from itertools import pairwise

from mixq_onnx.ops.window import HIDDEN, UNLIMITED, WIDEST, Window
from mixq_onnx.passes.attention.expressions import Band, Expression, Number, Term, substituted, terms
from mixq_onnx.passes.attention.intervals import bounds
from mixq_onnx.passes.attention.mask_inputs import MaskInputs


def window_of(bias: Expression, inputs: MaskInputs) -> tuple[Window, Expression] | None:
    """Return the window and the row, for a block whose queries are the last of its keys.

    The bands among the bias's terms cut the distances from a query to a key into stretches, and each is tried.
    """
    bands = {term: band for term in terms(bias) if (band := _band_of(term))}
    others = set(terms(bias)) - set(bands)
    if len(others) > 1 or any(set(term.dims[-3:-1]) - {1} for term in others):
        return None

    def at(distance: float) -> Expression:
        return substituted(bias, lambda term: Number(bands[term].at(distance), term.dtype) if term in bands else term)

    def level(distance: float) -> float | None:
        """Return the one hiding number that the bias has at this distance, if it has one."""
        levels = {bounds(at(distance), case) for case in inputs.cases(others)}
        return only.low if len(levels) == 1 and (only := levels.pop()).is_point and only.low <= HIDDEN else None

    starts = sorted({-math.inf, math.inf, *(edge for band in bands.values() for edge in (band.low, band.high + 1))})
    stretches = [(low, end - 1) for low, end in pairwise(starts)]
    inside = [(low, high) for low, high in stretches if low <= 0 <= high or level(low) is None]
    low, high = min(low for low, _ in inside), max(high for _, high in inside)
    levels = {level(start) for start, _ in stretches if not low <= start <= high}
    is_even = all(_are_equal(at(start), at(0), others, inputs) for start, _ in stretches if low <= start <= high)
    if not is_even or len(levels) != 1 or (outside := levels.pop()) is None:
        return None
    left, right = (int(size) if size <= WIDEST else UNLIMITED for size in (-low, high))
    return Window(left, right, outside), at(0)


def _band_of(term: Term) -> Band | None:
    return Band(-math.inf, 0, *term.triangle) if term.triangle else term.band


def _are_equal(one: Expression, other: Expression, found: set[Term], inputs: MaskInputs) -> bool:
    """Return whether two expressions of these terms are the same, or come to the same number in every case."""
    pairs = ((bounds(one, case), bounds(other, case)) for case in inputs.cases(found))
    return one == other or all(first == second and first.is_point for first, second in pairs)
