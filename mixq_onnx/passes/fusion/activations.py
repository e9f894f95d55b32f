"""GELU and SwiGLU join the quantizing pass of the layer after them."""

import math
from itertools import permutations

import numpy as np
from numpy.polynomial import polynomial

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.walk import attributes
from mixq_onnx.ops.fused import Fusion
from mixq_onnx.ops.prologues import GELU, GELU_TANH, SWIGLU, Prologue
from mixq_onnx.passes.fusion.fused_node import convert, fusable_layers
from mixq_onnx.passes.fusion.terms import Terms

_SLOPE = math.sqrt(2 / math.pi)
_GELUS = {"Erf": (GELU, [0, math.sqrt(0.5)]), "Tanh": (GELU_TANH, [0, _SLOPE, 0, 0.044715 * _SLOPE])}
"""GELU is x / 2 * (1 + f(p(x))): by f, the coefficients of p."""
_DEEPEST = 6


def fuse_activations(editor: Editor) -> None:
    for layer in fusable_layers(editor):
        if layer.is_plain and not editor.is_needed(layer.node.input[0], [layer.node]):
            terms = Terms(editor, layer)
            _fuse_gelu(terms)
            if layer.node.op_type == layer.op.name:
                _fuse_swiglu(terms)


def gated_operands(terms: Terms) -> tuple[str, str] | None:
    """Gate and up, if the layer's input is silu(gate) * up."""
    number, factors = terms.factors(terms.layer.node.input[0])
    if number != 1 or len(factors) > 3:
        return None
    for first, *rest in permutations(factors) if factors else ():
        swish, sigmoid = terms.node(first, "Swish"), terms.node(first, "Sigmoid")
        if swish and len(rest) == 1 and attributes(swish).get("alpha", 1) == 1:
            return swish.input[0], rest[0]
        if sigmoid and len(rest) == 2 and terms.origin(sigmoid.input[0]) == terms.origin(rest[0]):
            return rest[0], rest[1]
    return None


def _fuse_swiglu(terms: Terms) -> None:
    """The op takes both halves as one value, which a merged node or a model's own gate-and-up layer gives."""
    editor, operands = terms.editor, gated_operands(terms)
    if not operands or not (region := terms.region(*operands)):
        return
    gate, up = (_half(terms, name) for name in operands)
    if gate and up and (gate, up) == ((whole := gate[0], 0), (whole, 1)):
        editor.freeze(name for inner in region.nodes for name in inner.input)
        convert(editor, terms.layer, Fusion(SWIGLU), {"x": whole})


def _half(terms: Terms, name: str) -> tuple[str, int] | None:
    """The value whose columns this is half of, and 0 or 1 for which half."""
    shapes, k, half = terms.editor.shapes, terms.layer.k, terms.boundary(name)
    if not half or not (node := terms.editor.made_by(half, terms.layer.node, "Split", "Slice")):
        return None
    whole = node.input[0]
    if (shapes.width(half), shapes.width(whole)) != (k, 2 * k):
        return None
    if node.op_type == "Split":
        return (whole, list(node.output).index(half)) if len(node.output) == 2 else None
    run = shapes.integers.run_of(node)
    return (whole, int(run[1] != 0)) if run and run[1] in (0, k, -k) else None


def _fuse_gelu(terms: Terms) -> None:
    result = terms.layer.node.input[0]
    if (found := _gelu(terms, result)) and (region := terms.region(found[1])):
        terms.editor.stand_in(result, region.x)
        terms.editor.freeze(name for inner in region.nodes for name in inner.input)
        convert(terms.editor, terms.layer, Fusion(found[0]), {"x": region.x})


def _gelu(terms: Terms, name: str) -> tuple[Prologue, str] | None:
    if node := terms.node(name, "Gelu"):
        return GELU_TANH if attributes(node).get("approximate") == b"tanh" else GELU, node.input[0]
    number, factors = terms.factors(name)
    if number != 0.5 or len(factors) != 2:
        return None
    for x, gate in permutations(factors):
        if (found := terms.with_constant(gate, "Add")) and found[1] == 1 and (curve := terms.node(found[0], *_GELUS)):
            prologue, wanted = _GELUS[curve.op_type]
            coefficients = _polynomial(terms, curve.input[0], terms.origin(x))
            if coefficients is not None and terms.close(coefficients, wanted):
                return prologue, x
    return None


def _polynomial(terms: Terms, name: str, x: str, depth: int = _DEEPEST) -> np.ndarray | None:
    """The value's coefficients in x, from the constant term up."""
    if terms.origin(name) == x:
        return np.array([0.0, 1.0])
    if not depth or not (node := terms.node(name, "Add", "Mul", "Div", "Pow")):
        return terms.array(name)
    left, right = (_polynomial(terms, operand, x, depth - 1) for operand in node.input)
    if left is None or right is None:
        return None
    if node.op_type in ("Add", "Mul"):
        return polynomial.polyadd(left, right) if node.op_type == "Add" else polynomial.polymul(left, right)
    if len(right) > 1 or not right[0]:
        return None
    if node.op_type == "Div":
        return left / right
    return polynomial.polypow(left, int(right[0])) if right[0] in (2, 3) else None
