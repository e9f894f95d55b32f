"""This module describes computations that are not in the graph yet. Equal ones compare equal, so blocks share masks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mixq_onnx.graph.constants import evaluate_op
from mixq_onnx.graph.shapes.sizes import Dim

BOOL = np.dtype(bool)
ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Sqrt", "Reciprocal", "Min", "Max", "Where", "Not", "And", "Or"),
    *("Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual"),
)
"""The ops of which, beside Cast, a mask's expression is made."""


@dataclass(frozen=True)
class Number:
    value: float
    dtype: np.dtype

    @property
    def array(self) -> np.ndarray:
        return np.array(self.value, self.dtype)


class Band(NamedTuple):
    """A band has one value where key j lies between `low` and `high` places after query i, and another elsewhere."""

    low: float
    high: float
    within: float
    beyond: float

    def at(self, distance: float) -> float:
        return self.within if self.low <= distance <= self.high else self.beyond


@dataclass(frozen=True)
class Term:
    """A term is a value from which a mask is computed, element by element."""

    source: "Expression"
    dims: tuple[Dim, ...]
    dtype: np.dtype
    triangle: tuple[float, float] | None = None
    """If it is proved to be causal: its value at the keys that a query may see, and at the others."""
    band: Band | None = None
    """If it isn't causal, but is proved to depend on nothing but the distance from the query to the key."""


@dataclass(frozen=True)
class Step:
    op: str
    inputs: tuple["Expression", ...]
    attributes: tuple[tuple[str, Any], ...]


Expression = str | tuple[int, ...] | Number | Term | Step
"""A string names a value of the graph, and a tuple is a constant vector of int64."""


def step(op: str, *inputs: Expression, **attributes: Any) -> Step:
    return Step(op, inputs, tuple(attributes.items()))


def folded(op: str, *inputs: Expression, **attributes: Any) -> Expression:
    """Return an elementwise step, or what it comes to."""
    whole = step(op, *inputs, **attributes)
    if all(isinstance(operand, Number) for operand in inputs):
        result = evaluate(whole, {})
        return Number(result.item(), result.dtype)
    if op == "Add" and isinstance(inputs[0], Number) and inputs[0].value == 0:
        return inputs[1]
    if op == "And" and Number(True, BOOL) in inputs:
        return inputs[1 - inputs.index(Number(True, BOOL))]
    return whole


def size_of(value: Expression, axis: int) -> Step:
    """Return the size of an axis, as a vector of one element."""
    return step("Gather", step("Shape", value), (axis,))


def counting(size: Expression) -> Step:
    """Return the numbers from 0 up to a size, which is given as a vector of one element."""
    zero, one = (Number(value, np.dtype(np.int64)) for value in (0, 1))
    return step("Range", zero, step("Squeeze", size, (0,)), one)


def terms(expression: Expression) -> Iterator[Term]:
    if isinstance(expression, Term):
        yield expression
    elif isinstance(expression, Step):
        for operand in expression.inputs:
            yield from terms(operand)


def substituted(expression: Expression, change: Callable[[Term], Expression]) -> Expression:
    if isinstance(expression, Step):
        inputs = tuple(substituted(operand, change) for operand in expression.inputs)
        return folded("And", *inputs) if expression.op == "And" else replace(expression, inputs=inputs)
    return change(expression) if isinstance(expression, Term) else expression


def evaluate(expression: Expression, values: dict[Term, float]) -> np.ndarray:
    """Return one element of an elementwise expression, rounded as the graph would round it."""
    if isinstance(expression, Number):
        return expression.array
    if isinstance(expression, Term):
        return np.array(values[expression], expression.dtype)
    assert isinstance(expression, Step)
    operands = [evaluate(operand, values) for operand in expression.inputs]
    return evaluate_op(expression.op, operands, **dict(expression.attributes))
