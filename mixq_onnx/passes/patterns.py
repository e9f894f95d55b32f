"""Patterns, which state the nodes that compute a value in the way that one would write the formula.

    X = value("x")
    MEAN_SQUARE = node("ReduceMean", X * X | X**2, ...) + constant("epsilon")

`View.match` tries a pattern at a value, and returns what it captured by role: here "x" and "epsilon". A role that comes
twice must be the same value both times. `a | b` is either and `a & b` is both. The operands of Add and Mul may come in
any order, and a number stands for a constant that is exactly that number. `arithmetic.py` allows for more algebra.

The idea is that of onnxscript's rewriter. We don't use that, since it works on a graph in onnx-ir, while our shapes and
constants are proved on the `Editor`'s. It is also no dependency of ours but for exporting.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations
from types import EllipsisType
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, defs, helper

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.walk import attributes

Captures = Mapping[str, Any]
"""By role, the name of a value, the array of a constant, or a label."""

_COMMUTATIVE = ("Add", "Mul", "Max", "Min")


@dataclass(frozen=True)
class View:
    """A view is the graph as a pattern sees it from one node: that node's own scope, and no other."""

    editor: Editor
    beside: NodeProto
    precision: int | None = None
    """An element type. If it is given, patterns look through casts that keep at least this precision."""
    width: int = 1
    """The columns of a constant that has one number for each."""

    def match(self, pattern: "Pattern", name: str, known: Captures | None = None) -> Captures | None:
        """Return what the pattern captures at a value, in the first way in which it fits, or None if there is none."""
        return next(pattern.fits(self, name, known or {}), None)

    def forms(self, name: str) -> list[str]:
        """List a value, and then each earlier form of it behind a cast that patterns look through."""
        editor, exact, forms = self.editor, (self.precision, TensorProto.FLOAT, TensorProto.DOUBLE), [name]
        while self.precision and (cast := editor.made_by(forms[-1], self.beside, "Cast", "CastLike", "Identity")):
            if any(editor.element_type(form) not in exact for form in (cast.input[0], forms[-1])):
                break
            forms.append(cast.input[0])
        return forms

    def origin(self, name: str) -> str:
        return self.forms(name)[-1]

    def producer(self, name: str) -> NodeProto:
        """Return the node behind a value at which a `node` pattern fits."""
        return self.editor.flow.producer[self.origin(name)]

    def node(self, name: str, *op_types: str, output: int = 0) -> NodeProto | None:
        """Return the node that has a value as that output, if it is one of these ops and the value is no constant."""
        name = self.origin(name)
        found = self.editor.made_by(name, self.beside, *op_types)
        is_output = found and name in found.output[output : output + 1]
        return found if is_output and name not in self.editor.constants else None

    def array(self, name: str, *, per_column: bool = False) -> np.ndarray | None:
        """Return a constant that is one number, or else may have one for each column, flat and in float64."""
        if name not in self.editor.constants:
            return None
        shape, _ = self.editor.constants.describe(name)
        if math.prod(shape) != 1 and not (per_column and math.prod(shape) == shape[-1] == self.width):
            return None
        return self.editor.constants[name].read().astype(np.float64).reshape(-1)

    def number(self, name: str) -> float | None:
        return None if (array := self.array(name)) is None else float(array[0])


@dataclass(frozen=True)
class Pattern:
    fits: Callable[[View, str, Captures], Iterator[Captures]]
    """From a value and the captures so far, it yields all captures for each way in which the pattern fits there."""

    def where(self, test: Callable[[View, str], object]) -> "Pattern":
        """Return a pattern that fits only where the value also passes a test."""
        return Pattern(lambda view, name, known: (found for found in self.fits(view, name, known) if test(view, name)))

    def named(self, role: str) -> "Pattern":
        """Return a pattern that also captures the value, which must be the same as any other in this role."""

        def fits(view: View, name: str, known: Captures) -> Iterator[Captures]:
            if role not in known or view.origin(known[role]) == view.origin(name):
                yield from self.fits(view, name, {role: name, **known})

        return Pattern(fits)

    def labelled(self, **labels: object) -> "Pattern":
        """Return a pattern that adds these labels to the captures, so that a check can tell alternatives apart."""
        return Pattern(lambda view, name, known: self.fits(view, name, {**known, **labels}))

    def __or__(self, other: "Pattern") -> "Pattern":
        return either(self, other)

    def __and__(self, other: "Pattern") -> "Pattern":
        return Pattern(lambda view, name, known: fit_each([self, other], view, [name, name], known))

    def __add__(self, other: "Pattern | float") -> "Pattern":
        return node("Add", self, other)

    def __sub__(self, other: "Pattern | float") -> "Pattern":
        return node("Sub", self, other)

    def __mul__(self, other: "Pattern | float") -> "Pattern":
        return node("Mul", self, other)

    def __truediv__(self, other: "Pattern | float") -> "Pattern":
        return node("Div", self, other)

    def __pow__(self, other: "Pattern | float") -> "Pattern":
        return node("Pow", self, other)


ANYTHING = Pattern(lambda view, name, known: iter([known]))


def value(role: str) -> Pattern:
    """Match any value, and capture its name."""
    return ANYTHING.named(role)


def constant(role: str, *, per_column: bool = False) -> Pattern:
    """Match a constant as `View.array` reads it, however the graph computes it, and capture its numbers."""

    def fits(view: View, name: str, known: Captures) -> Iterator[Captures]:
        array = view.array(name, per_column=per_column)
        if array is not None and (role not in known or np.array_equal(known[role], array)):
            yield {**known, role: array}

    return Pattern(fits)


def either(*patterns: Pattern) -> Pattern:
    """Match any of the patterns, and try them in this order."""
    return Pattern(lambda view, name, known: (found for each in patterns for found in each.fits(view, name, known)))


def node(
    op_types: str | Sequence[str], *inputs: Pattern | float | EllipsisType, output: int = 0, **settings: object
) -> Pattern:
    """Match an output of a standard op with these inputs and attributes. A last `...` allows any further inputs."""
    types = [op_types] if isinstance(op_types, str) else op_types
    operands = [each if isinstance(each, Pattern) else _exactly(each) for each in inputs if each is not ...]

    def fits(view: View, name: str, known: Captures) -> Iterator[Captures]:
        found = view.node(name, *types, output=output)
        if not found or any(_attribute(found, key) != wanted for key, wanted in settings.items()):
            return
        if len(found.input) == len(operands) or (... in inputs and len(found.input) > len(operands)):
            in_any_order = found.op_type in _COMMUTATIVE
            for names in permutations(found.input, len(operands)) if in_any_order else [found.input[:]]:
                yield from fit_each(operands, view, names, known)

    return Pattern(fits)


def at_least(inner: Pattern, role: str) -> Pattern:
    """Match `inner` as it is, or raised to a constant lower bound, which is then captured."""
    clipped = node("Clip", inner, constant(role), ...).where(lambda view, name: not any(view.producer(name).input[2:]))
    return inner | clipped | node("Max", inner, constant(role))


def fit_each(patterns: Sequence[Pattern], view: View, names: Sequence[str], known: Captures) -> Iterator[Captures]:
    """Yield the captures for each way in which every pattern fits the value in the same place."""
    if not patterns:
        yield known
        return
    for found in patterns[0].fits(view, names[0], known):
        yield from fit_each(patterns[1:], view, names[1:], found)


def _exactly(number: float) -> Pattern:
    return ANYTHING.where(lambda view, name: view.number(name) == number)


def _attribute(found: NodeProto, key: str) -> object:
    """Return an attribute of a node, or the op's default for it."""
    if key in (given := attributes(found)):
        return given[key]
    return helper.get_attribute_value(defs.get_schema(found.op_type).attributes[key].default_value)
