"""This pass moves an activation function into the quantizing pass of the layer after it."""

import math
from collections.abc import Iterator
from itertools import permutations

import numpy as np
from numpy.polynomial import polynomial

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.graph.walk import attributes
from mixq_onnx.ops.fusion import Fusion
from mixq_onnx.ops.prologues import GATED, GELU, GELU_TANH, PLAIN, RELU, SILU, Prologue
from mixq_onnx.passes.base import Declined, Match
from mixq_onnx.passes.fusion.fused_node import check_fusable, convert, each_layer
from mixq_onnx.passes.fusion.terms import Terms

_SLOPE = math.sqrt(2 / math.pi)
_GELUS = {"Erf": (GELU, [0, math.sqrt(0.5)]), "Tanh": (GELU_TANH, [0, _SLOPE, 0, 0.044715 * _SLOPE])}
"""GELU is x / 2 * (1 + f(p(x))): by f, the coefficients of p."""
_CURVES = ("Gelu", "Erf", "Tanh", "Sigmoid", "Swish", "Relu", "LeakyRelu", "Elu", "Softplus", "Mish", "HardSwish")
_DEEPEST = 6


def fuse_activations(editor: Editor) -> Iterator[Match]:
    return each_layer(editor, "activation", _fuse_activation)


def _fuse_activation(editor: Editor, layer: QuantizedNode) -> bool:
    terms, result = Terms(editor, layer), layer.node.input[0]
    if layer.op.fusion.prologue != PLAIN:
        return False
    number, factors = terms.factors(result)
    alone = _activation(terms, number, factors)
    if alone and alone[0] != SILU:
        prologue, region = alone[0], terms.region(alone[1])
        x = region.x
    elif gated := gated_activation(terms):
        prologue, operands = gated
        check_fusable(layer, Fusion(prologue))  # If this fails, gate and up were not merged for the layer.
        region, x = terms.region(*operands), _joined(terms, operands)
    elif any(_is_curve(terms, factor) for factor in factors):
        raise Declined("a fused op has only ReLU, GELU, gated GELU and SwiGLU")
    else:
        return False
    if editor.is_needed(result, [layer.node]):
        raise Declined("other nodes need its result too")
    check_fusable(layer, Fusion(prologue))
    if not prologue.is_gated:
        editor.stand_in(result, x)
    editor.freeze(region.inputs)
    convert(editor, layer, Fusion(prologue), {"x": x})
    return True


def _is_curve(terms: Terms, name: str) -> bool:
    """Return whether a value comes from an activation function, perhaps plus a constant."""
    return bool(terms.node((terms.with_constant(name, "Add") or [name])[0], *_CURVES))


def gated_activation(terms: Terms) -> tuple[Prologue, tuple[str, str]] | None:
    """Return the prologue, with gate and up, if the layer's input is activation(gate) * up."""
    number, factors = terms.factors(terms.layer.node.input[0])
    for index, up in enumerate(factors):
        if (found := _activation(terms, number, factors[:index] + factors[index + 1 :])) and found[0] in GATED:
            return GATED[found[0]], (found[1], up)
    return None


def _joined(terms: Terms, operands: tuple[str, str]) -> str:
    """Return the value that holds gate and up side by side, as a merged node or a model's own layer gives it."""
    gate, up = (_half(terms, name) for name in operands)
    if not gate or (gate, up) != ((gate[0], 0), (gate[0], 1)):
        raise Declined("its gate and up are not the first and second half of one value")
    return gate[0]


def _half(terms: Terms, name: str) -> tuple[str, int] | None:
    """Return the value whose columns this is half of, and 0 or 1 for which half."""
    shapes, k, half = terms.editor.shapes, terms.layer.k, terms.boundary(name)
    if not half or not (node := terms.editor.made_by(half, terms.layer.node, "Split", "Slice")):
        return None
    whole = node.input[0]
    if (shapes.width(half), shapes.width(whole)) != (k, 2 * k):
        return None
    if node.op_type == "Split":
        return (whole, list(node.output).index(half)) if len(node.output) == 2 else None
    run = shapes.integers.run_of(node)
    return (whole, 0 if run[1] == 0 else 1) if run and run[1] in (0, k, -k) else None


def _activation(terms: Terms, number: float, factors: list[str]) -> tuple[Prologue, str] | None:
    """Return the activation function that this product spells, and its input."""
    if (number, len(factors)) == (1, 1) and (node := terms.node(factors[0], "Gelu", "Relu", "Swish")):
        options = attributes(node)
        if options.get("alpha", 1) != 1:
            return None
        gelu = GELU_TANH if options.get("approximate") == b"tanh" else GELU
        return {"Gelu": gelu, "Relu": RELU, "Swish": SILU}[node.op_type], node.input[0]
    for x, gate in permutations(factors) if len(factors) == 2 else ():
        sigmoid, plus_one = terms.node(gate, "Sigmoid"), terms.with_constant(gate, "Add")
        if number == 1 and sigmoid and terms.origin(sigmoid.input[0]) == terms.origin(x):
            return SILU, x
        if number == 0.5 and plus_one and plus_one[1] == 1 and (curve := terms.node(plus_one[0], *_GELUS)):
            prologue, wanted = _GELUS[curve.op_type]
            coefficients = _polynomial(terms, curve.input[0], terms.origin(x))
            if coefficients is not None and terms.close(coefficients, wanted):
                return prologue, x
    return None


def _polynomial(terms: Terms, name: str, x: str, depth: int = _DEEPEST) -> np.ndarray | None:
    """Return the value's coefficients in x, from the constant term up."""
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
