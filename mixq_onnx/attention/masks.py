"""What a bias amounts to. One made of a triangle and a flag for each key has four values, which are simply tried."""

from dataclasses import dataclass
from itertools import product

from onnx import TensorProto

from mixq_onnx.attention.block import Block, Declined
from mixq_onnx.attention.expressions import Expression, Number, Term, evaluate, step, substituted, terms

HIDDEN = -1e4
"""A bias this low leaves a key no weight beside a visible one. The first BERT uses just that."""


@dataclass(frozen=True)
class Mask:
    bias: Expression | None = None
    """Of rank 4."""
    causal: bool = False
    real: Expression | None = None
    """[B,Sk] in int32, if the bias does nothing but hide the keys at which this is 0."""


def mask_of(block: Block, *, padding_matters: bool) -> Mask:
    """A query that sees no key spreads its weight over all of them, later ones too, unless they are hidden by -inf.

    That happens only to padding. Where results for padding matter, such a triangle has to stay in the bias.
    """
    found = set(terms(block.bias))
    triangles = {term: term.triangle for term in found if term.triangle}
    others = found - set(triangles)
    if len(others) > 1 or any(set(term.dims[-3:-1]) - {1} for term in others):
        return Mask(_as_input(block.bias, block))
    table = {}
    for later, flag in product((False, True), repeat=2):
        values = {term: sides[later] for term, sides in triangles.items()} | dict.fromkeys(others, flag)
        table[later, flag] = float(evaluate(block.bias, values))
    dark = HIDDEN if not others or not padding_matters else float("-inf")
    causal = bool(triangles) and all(table[True, flag] <= dark for flag in (False, True))
    if triangles and not causal:
        return Mask(_as_input(block.bias, block))
    if not others and table[False, False] == 0:
        return Mask(causal=causal)
    bias = substituted(block.bias, lambda term: Number(term.triangle[0], term.dtype) if term.triangle else term)
    real = next((_real(term, block, table[False, False], table[False, True]) for term in others), None)
    return Mask(_as_input(bias, block), causal, real)


def lengths_of(real: Expression) -> Expression:
    return step("ReduceSum", real, (1,), keepdims=0)


def _real(flags: Term, block: Block, if_zero: float, if_one: float) -> Expression | None:
    batch = flags.dims[0] if len(flags.dims) == 4 else 1
    if max(if_zero, if_one) != 0 or not min(if_zero, if_one) <= HIDDEN or (batch == 1) != (block.extent.batch == 1):
        return None
    nonzero = step("Cast", flags, to=TensorProto.BOOL)
    return step("Flatten", step("Cast", step("Not", nonzero) if if_one else nonzero, to=TensorProto.INT32), axis=-1)


def _as_input(bias: Expression, block: Block) -> Expression:
    shapes = [term.dims for term in terms(bias)]
    if any(len(dims) > 4 for dims in shapes):
        raise Declined("its mask has more than four axes")
    if block.extent.keys != 1 and all(dims[-1:] in ((), (1,)) for dims in shapes):
        raise Declined("its mask is the same for all keys")
    return bias if any(len(dims) == 4 for dims in shapes) else step("Expand", bias, (1, 1, 1, 1))
