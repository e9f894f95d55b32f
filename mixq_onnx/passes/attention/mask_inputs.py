"""This module follows a term of a mask back to the values that it can take and the input that it repeats."""

import math
import re
from itertools import product
from typing import NamedTuple

import numpy as np

from mixq_onnx.data.roles import Role, role_of
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.walk import is_op
from mixq_onnx.ops.window import HIDDEN
from mixq_onnx.passes.attention.axes import COPYING, whole_axis
from mixq_onnx.passes.attention.axis_origins import Origins, Root
from mixq_onnx.passes.attention.block import Unproved
from mixq_onnx.passes.attention.expression_reader import ExpressionReader
from mixq_onnx.passes.attention.expressions import BOOL, ELEMENTWISE, Expression, Number, Step, Term, evaluate, terms
from mixq_onnx.passes.attention.intervals import SCORES, Range, bounds, type_of_result

MOST_CASES = 64
"""Combinations of values that are tried one by one. Beyond that, a term's values merge into one range."""
_LARGEST = 1 << 24  # elements of a constant that is read
_LINEAR = ("Cast", "Add", "Sub", "Mul", "Div", "Neg", "Max", "Where")
_NOT_A_MASK = "the keys that it hides don't come from the mask input of their sequence"


class PaddingMask(NamedTuple):
    """A padding mask is a graph input that has a flag for each token of a sequence."""

    name: str
    real: int
    """The flag of a real token, 1 or 0. Padding has the other."""


class Flags(NamedTuple):
    """Flags are a term that only repeats a padding mask, with its value at real tokens and at padding."""

    term: Term
    mask: PaddingMask
    if_real: float
    if_padding: float


class MaskInputs:
    def __init__(self, editor: Editor, origins: Origins) -> None:
        self._editor, self._origins, self._reader = editor, origins, ExpressionReader(editor, None)
        self._inputs = [value.name for value in editor.graph.input]
        self._values: dict[Term, list[Range]] = {}

    def values(self, term: Term) -> list[Range]:
        """Return ranges that together hold every element of the term, whatever the model is fed."""
        if term not in self._values:
            self._values[term] = self._find_values(term)
        return self._values[term]

    def cases(self, found: set[Term]) -> list[dict[Term, Range]]:
        """Return every combination of the terms' values."""
        choices = {term: self.values(term) for term in found}
        if math.prod(map(len, choices.values())) > MOST_CASES:
            choices = {term: [Range.of(*np.ravel(values))] for term, values in choices.items()}
        return [dict(zip(choices, chosen, strict=True)) for chosen in product(*choices.values())]

    def flags(self, bias: Expression, term: Term, keys: frozenset[Root]) -> Flags | None:
        """Return how a bias of this one term hides the padding of the sequence whose roots are `keys`.

        The result is None if the bias does something other than hide keys. If it does hide keys, but they aren't
        proved to be padding, `Unproved` is raised.
        """
        chain, inner = [term], [bias]
        while (expression := self._inner(chain[-1])) and len(found := set(terms(expression))) == 1:
            chain.append(found.pop())
            inner.append(expression)
        source = chain[-1]
        sides = [_evaluated(chain, inner, flag) for flag in (0, 1)]
        levels = [float(evaluate(bias, {term: side})) for side in sides]
        if max(levels) != 0 or not min(levels) <= HIDDEN or 0 not in sides:
            if term.dtype == BOOL and min(float(evaluate(bias, {term: flag})) for flag in (0, 1)) <= HIDDEN:
                raise Unproved(_NOT_A_MASK)
            return None
        real = levels.index(0)
        if not isinstance(name := source.source, str) or not self._is_mask_of(name, real, chain, keys):
            raise Unproved(_NOT_A_MASK)
        if source.dtype.kind in "biu":
            is_flag = any(link.dtype == BOOL for link in chain) or all(map(_is_linear, inner))
        else:
            is_flag = bool(real) and _is_only_tested_for_zero(inner)
        if not is_flag:
            raise Unproved(f"values of '{name}' other than 0 and 1 would be neither real tokens nor padding")
        return Flags(term, PaddingMask(name, real), sides[real], sides[1 - real])

    def _find_values(self, term: Term) -> list[Range]:
        editor, name = self._editor, term.source
        if term.triangle or term.dtype == BOOL:
            return [Range.of(value) for value in term.triangle or (0, 1)]
        if term.band:
            return [Range.of(term.band.within), Range.of(term.band.beyond)]
        if inner := self._inner(term):
            return sorted({bounds(inner, case) for case in self.cases(set(terms(inner)))})
        if isinstance(name, str) and name in editor.constants and not editor.may_be_overridden(name):
            if (array := editor.fixed_value(name, _LARGEST)) is not None:
                wide = array.astype(np.float64)
                parts = wide[wide <= HIDDEN], wide[wide > HIDDEN]
                return [Range.of(part.min(), part.max()) for part in parts if part.size] or [Range.of_type(term.dtype)]
        elif isinstance(name, str) and (node := editor.flow.producer.get(name)) and is_op(node, "MatMul", "Einsum"):
            return [SCORES]
        return [Range.of_type(term.dtype)]

    def _inner(self, term: Term) -> Expression | None:
        """Return the expression whose elements the term holds, in whatever order."""
        if isinstance(term.source, Step):
            return term.source if _is_elementwise(term.source) else None
        if not isinstance(term.source, str) or term.source in self._editor.constants:
            return None
        node = self._editor.flow.producer.get(term.source)
        if not node or not is_op(node, *COPYING) or self._editor.shapes.rank(node.input[0]) is None:
            return None
        return self._reader.read(node.input[0]) if self._editor.element_type(node.input[0]) else None

    def _is_mask_of(self, name: str, real: int, chain: list[Term], keys: frozenset[Root]) -> bool:
        """Return whether a value is the one mask input of the keys' sequence, and reaches them in order."""
        editor, origins = self._editor, self._origins
        if name not in self._inputs or not (rank := editor.shapes.rank(name)):
            return False
        tokens, likeness = (name, rank - 1), mask_likeness(name)
        if likeness is None or (not likeness and tokens in keys) or (not real and "pad" not in name.lower()):
            return False
        if set(editor.shapes[name].dims[1:-1]) - {1}:
            return False
        value = next(link.source for link in chain if isinstance(link.source, str))
        for axis in {0 if rank > 1 else -1, -1}:
            if whole_axis(editor, name, axis):
                held = [place for place, roots in origins.places(value).items() if (name, axis % rank) in roots]
                if held != [whole_axis(editor, value, axis)]:
                    return False
        return not any(self._is_rival(other, tokens, likeness) for other in self._inputs if other != name)

    def _is_rival(self, other: str, tokens: Root, likeness: int) -> bool:
        """Return whether another input is as likely to be the mask of this sequence."""
        editor, rivalry = self._editor, mask_likeness(other)
        if rivalry is None or rivalry < likeness or not (rank := editor.shapes.rank(other)):
            return False
        if not editor.flow.readers[other]:
            return rivalry > likeness
        if set(editor.shapes[other].dims[1:-1]) - {1} or (not rivalry and self._is_looked_up(other)):
            return False
        return self._origins.family((other, rank - 1)) == self._origins.family(tokens)

    def _is_looked_up(self, name: str) -> bool:
        """Return whether an input holds indices into a table, as token ids do."""
        return any(
            (is_op(node, "Gather") and node.input[1] == name)
            or (is_op(node, "Cast", *COPYING) and node.input[0] == name and self._is_looked_up(node.output[0]))
            for node in self._editor.flow.readers[name]
        )


def mask_likeness(name: str) -> int | None:
    """Return how surely a name is that of a padding mask, from 0 to 2, or None if it names another kind of input."""
    if role := role_of(name):
        return 2 if role in (Role.MASK, Role.DECODER_MASK) else None
    return int(bool(re.search("mask(?!ed)|padding", name, re.IGNORECASE)))


def _evaluated(chain: list[Term], inner: list[Expression], flag: float) -> float:
    """Return the first term's value where the last is `flag`. Each term is the next expression, of the next term."""
    for term, expression in reversed(list(zip(chain, inner, strict=True))[1:]):
        flag = evaluate(expression, {term: flag}).item()
    return flag


def _is_only_tested_for_zero(inner: list[Expression]) -> bool:
    """Return whether the first thing that is computed from the input, the last term, is whether it is 0."""
    test = next((expression for expression in reversed(inner) if isinstance(expression, Step)), None)
    while test and len(steps := [operand for operand in test.inputs if isinstance(operand, Step)]) == 1:
        test = steps[0]
    if test and test.op == "Equal":
        return any(isinstance(operand, Number) and operand.value == 0 for operand in test.inputs)
    return test is not None and test.op == "Cast" and type_of_result(test) == BOOL


def _is_elementwise(expression: Expression) -> bool:
    if isinstance(expression, Step):
        return expression.op in (*ELEMENTWISE, "Cast") and all(map(_is_elementwise, expression.inputs))
    return isinstance(expression, Number | Term)


def _is_linear(expression: Expression) -> bool:
    """Return whether it reads its term once and only shifts, scales or clamps it, as (1 - mask) * -10000 does."""
    if isinstance(expression, Step):
        return (
            expression.op in _LINEAR and len(list(terms(expression))) <= 1 and all(map(_is_linear, expression.inputs))
        )
    return True
