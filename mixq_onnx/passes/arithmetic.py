"""Patterns for products, polynomials and scales, which fit however an exporter has ordered and bracketed them."""

import math
from collections.abc import Iterator, Sequence
from itertools import permutations
from types import EllipsisType

import ml_dtypes
import numpy as np
from numpy.polynomial.polynomial import polyadd, polymul, polypow
from onnx import TensorProto

from mixq_onnx.graph.model import dtype_of
from mixq_onnx.passes.patterns import Captures, Pattern, View, constant, fit_each, value

Factor = Pattern | float

_DEEPEST = 6  # operations in a product or a polynomial; GELU's product has three
_MOST_STEPS = 3  # factors and terms after a scaled value
_STEP = value("rest") + constant("term", per_column=True) | value("rest") * constant("factor", per_column=True)


def product(*factors: Factor | EllipsisType) -> Pattern:
    """Match a product of these factors, whose numbers may be spread over Muls and Divs. `...` allows any others."""
    patterns = [factor for factor in factors if isinstance(factor, Pattern)]
    wanted = math.prod(factor for factor in factors if isinstance(factor, int | float))

    def fits(view: View, name: str, known: Captures) -> Iterator[Captures]:
        number, names = _factors(view, name)
        if ... in factors or (number, len(names)) == (wanted, len(patterns)):
            for order in permutations(names, len(patterns)):
                yield from fit_each(patterns, view, order, known)

    return Pattern(fits)


def polynomial(role: str, coefficients: Sequence[float]) -> Pattern:
    """Match a polynomial in a value that is already captured, with these coefficients from the constant term up.

    They may be rounded to the view's precision, or to five digits.
    """

    def fits(view: View, name: str, known: Captures) -> Iterator[Captures]:
        found = _coefficients(view, name, view.origin(known[role]))
        tolerance = max(float(ml_dtypes.finfo(dtype_of(view.precision or TensorProto.FLOAT)).eps), 1e-4)
        if found is not None and len(found) == len(coefficients) and np.allclose(found, coefficients, tolerance, 0):
            yield known

    return Pattern(fits)


def scaled(inner: Pattern) -> Pattern:
    """Match scale * inner + shift, in a few steps or none. Both are captured, and may have a number for each column."""

    def fits(view: View, name: str, known: Captures) -> Iterator[Captures]:
        scale, shift = np.ones(1), np.zeros(1)
        for _ in range(_MOST_STEPS + 1):
            yield from inner.fits(view, name, {**known, "scale": scale, "shift": shift})
            if not (step := view.match(_STEP, name)):
                return
            name = step["rest"]
            scale, shift = (scale, shift + scale * step["term"]) if "term" in step else (scale * step["factor"], shift)

    return Pattern(fits)


def _factors(view: View, name: str, depth: int = _DEEPEST) -> tuple[float, list[str]]:
    """Return a value as a number times other values."""
    if (number := view.number(name)) is not None:
        return number, []
    if depth and (node := view.node(name, "Mul", "Div")):
        (left, some), (right, others) = (_factors(view, operand, depth - 1) for operand in node.input)
        if node.op_type == "Mul":
            return left * right, some + others
        if right and not others:
            return left / right, some
    return 1.0, [name]


def _coefficients(view: View, name: str, x: str, depth: int = _DEEPEST) -> np.ndarray | None:
    """Return a value's coefficients in x, from the constant term up, or None if it is no polynomial in x."""
    if view.origin(name) == x:
        return np.array([0.0, 1.0])
    if not depth or not (node := view.node(name, "Add", "Mul", "Div", "Pow")):
        return view.array(name)
    left, right = (_coefficients(view, operand, x, depth - 1) for operand in node.input)
    if left is None or right is None:
        return None
    if node.op_type in ("Add", "Mul"):
        return polyadd(left, right) if node.op_type == "Add" else polymul(left, right)
    if len(right) > 1 or not right[0]:
        return None
    if node.op_type == "Div":
        return left / right
    return polypow(left, int(right[0])) if right[0] in (2, 3) else None
