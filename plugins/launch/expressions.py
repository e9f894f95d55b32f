"""Integer expressions of a call's sizes and addresses, which the native core evaluates on every call.

Launches are described by ordinary arithmetic. Given ints, it yields the launches of one call. Given expressions, it
yields the launch table for all calls.
"""

from dataclasses import dataclass
from enum import IntEnum
from typing import overload


class Operation(IntEnum):
    """These numbers are those of `Operation` in runtime/table.h."""

    CONSTANT = 0
    DIMENSION = 1
    ROWS = 2
    ADDRESS = 3
    WORKSPACE = 4
    MULTIPROCESSORS = 5
    SETTLED = 6
    ADD = 7
    SUBTRACT = 8
    MULTIPLY = 9
    DIVIDE = 10
    MINIMUM = 11
    MAXIMUM = 12
    LESS = 13
    SELECT = 14


@dataclass(frozen=True, eq=False)
class Expression:
    """The operands of an operation before ADD are plain numbers, such as an input and an axis."""

    operation: Operation
    operands: tuple["Value", ...] = ()

    def __add__(self, other: "Value") -> "Value":
        return Expression(Operation.ADD, (self, other))

    def __sub__(self, other: "Value") -> "Value":
        return Expression(Operation.SUBTRACT, (self, other))

    def __mul__(self, other: "Value") -> "Value":
        return Expression(Operation.MULTIPLY, (self, other))

    def __floordiv__(self, other: "Value") -> "Value":
        return Expression(Operation.DIVIDE, (self, other))

    def __rfloordiv__(self, other: int) -> "Value":
        return Expression(Operation.DIVIDE, (other, self))

    def __lt__(self, other: "Value") -> "Value":
        return Expression(Operation.LESS, (self, other))

    def __gt__(self, other: "Value") -> "Value":
        return Expression(Operation.LESS, (other, self))

    def __bool__(self) -> bool:
        raise TypeError("an expression has no value yet: use where, minimum or maximum")

    __radd__, __rmul__ = __add__, __mul__


Value = int | Expression

ROWS = Expression(Operation.ROWS)
"""The product of all but the last dimension of the first input. In a shape it stands for those dimensions."""
WORKSPACE = Expression(Operation.WORKSPACE)
MULTIPROCESSORS = Expression(Operation.MULTIPROCESSORS)
SETTLED = Expression(Operation.SETTLED)
"""The inputs that no launch still running can be writing, as the host promises: 0 for none, or one of these."""
STORED, ALL_BUT_FIRST = 1, 2


def minimum(a: Value, b: Value) -> Value:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else Expression(Operation.MINIMUM, (a, b))


def maximum(a: Value, b: Value) -> Value:
    return max(a, b) if isinstance(a, int) and isinstance(b, int) else Expression(Operation.MAXIMUM, (a, b))


def differ(a: Value, b: Value) -> Value:
    return minimum(a, b) < maximum(a, b)


def where(condition: Value, then: Value, otherwise: Value = 0) -> Value:
    """Return `then` if the condition is not 0."""
    if isinstance(condition, int):
        return then if condition else otherwise
    return Expression(Operation.SELECT, (condition, then, otherwise))


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Value, b: int) -> Value: ...
def ceil_div(a: Value, b: int) -> Value:
    return (a + (b - 1)) // b


@overload
def round_up(a: int, b: int) -> int: ...
@overload
def round_up(a: Value, b: int) -> Value: ...
def round_up(a: Value, b: int) -> Value:
    return ceil_div(a, b) * b


class Code:
    """Instructions in the order of evaluation. Each has a register for its result, and none is listed twice."""

    def __init__(self) -> None:
        self.instructions: dict[tuple[int, ...], int] = {}
        self._known: dict[Expression, int] = {}

    def register(self, value: Value) -> int:
        """Add the instructions that compute `value`, and return the register that holds it."""
        if isinstance(value, int):
            value = Expression(Operation.CONSTANT, (value,))
        if value not in self._known:
            computed = value.operation >= Operation.ADD
            operands = [self.register(x) if computed or not isinstance(x, int) else x for x in value.operands]
            instruction = (value.operation, *operands, 0, 0, 0)[:4]
            self._known[value] = self.instructions.setdefault(instruction, len(self.instructions))
        return self._known[value]
