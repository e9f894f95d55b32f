"""This module bounds an elementwise expression over all the values that its terms can take."""

import math
from collections.abc import Mapping, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from mixq_onnx.graph.model import dtype_of
from mixq_onnx.passes.attention.expressions import BOOL, Expression, Number, Step, Term, evaluate, step

SWALLOWING = -1e20
"""A bias this low, once added in fp32, leaves no trace of the score."""
_GAP = 1e3  # between two scores, for the lower one to have no weight

_MONOTONE = ("Add", "Sub", "Mul", "Neg", "Min", "Max", "Not", "And", "Or", "Cast")
"""In each operand, so their extremes lie at the corners."""


class Range(NamedTuple):
    low: float
    high: float

    @classmethod
    def of(cls, *values: float) -> "Range":
        return cls(float(min(values)), float(max(values)))

    @classmethod
    def of_type(cls, dtype: np.dtype) -> "Range":
        if dtype.kind in "iu":
            return cls(np.iinfo(dtype).min, np.iinfo(dtype).max)
        return cls(0, 1) if dtype == BOOL else cls(-math.inf, math.inf)

    @property
    def is_point(self) -> bool:
        return self.low == self.high

    def is_far_below(self, other: "Range") -> bool:
        """Return whether a Softmax gives such a score no weight beside the other."""
        return other.low - self.high >= _GAP


ZERO = Range(0, 0)
SCORES = Range(-1e3, 1e3)
"""What activations are taken to stay within. Any mask of -10,000 counts on that too."""


def bounds(expression: Expression, given: Mapping[Term, Range]) -> Range:
    """Return a range that holds every value of the expression but NaN, rounded as the graph would round it."""
    if isinstance(expression, Number):
        return Range.of(expression.value)
    if isinstance(expression, Term):
        return given[expression]
    assert isinstance(expression, Step)
    operands = [(bounds(operand, given), type_of_result(operand)) for operand in expression.inputs]
    return applied(expression.op, operands, type_of_result(expression), **dict(expression.attributes))


def applied(op: str, operands: Sequence[tuple[Range, np.dtype]], dtype: np.dtype, **attributes: int) -> Range:
    """Return the range of one op's result, of type `dtype`, from the range and the type of each operand."""
    ranges = [found for found, _ in operands]
    if op == "Where":
        taken = [side for side, flag in zip(ranges[1:], (1, 0), strict=True) if flag in ranges[0]]
        return Range.of(*(end for side in taken for end in side))
    if (op == "Mul" and ZERO in ranges) or (op == "Div" and ranges[0] == ZERO):
        return ZERO
    exact = all(found.is_point for found in ranges)
    wraps = dtype.kind in "iu" or (op == "Cast" and dtype == BOOL)
    if not exact and (wraps or not (op in _MONOTONE or (op == "Div" and ranges[1].is_point))):
        return Range.of_type(dtype)
    ends = [{Number(int(end) if kind.kind in "biu" else end, kind) for end in found} for found, kind in operands]
    corners = [evaluate(step(op, *corner, **attributes), {}).item() for corner in product(*ends)]
    values = [0 if math.isnan(value) and op == "Mul" else value for value in corners]  # 0 times infinity
    values = [value for value in values if not math.isnan(value)]
    return Range(min(values), max(values)) if values else Range.of_type(dtype)


def type_of_result(expression: Expression) -> np.dtype:
    if isinstance(expression, Number | Term):
        return expression.dtype
    assert isinstance(expression, Step)
    if expression.op == "Cast":
        return dtype_of(dict(expression.attributes)["to"])
    if expression.op.startswith(("Equal", "Less", "Greater")):
        return BOOL
    return type_of_result(expression.inputs[1 if expression.op == "Where" else 0])
