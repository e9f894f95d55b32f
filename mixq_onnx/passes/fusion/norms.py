"""This pass moves LayerNorm or RMSNorm, and the residual Add before it, into the next layer's quantizing pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np
from onnx import NodeProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.graph.walk import attributes
from mixq_onnx.ops.fusion import Fusion
from mixq_onnx.ops.prologues import LAYER_NORM, PLAIN, RMS_NORM
from mixq_onnx.passes.base import Declined, Match
from mixq_onnx.passes.fusion.fused_node import check_fusable, convert, each_layer, is_residual
from mixq_onnx.passes.fusion.terms import Region, Terms

_NORM_OPS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_DEFAULT_EPSILON = 1e-5
_MOST_FACTORS = 4
_OTHER_AXES = "the graph doesn't prove that it runs over the last axis alone"


@dataclass(frozen=True)
class _Norm:
    """A norm is gamma * (x - its mean, if centred) / sqrt(the mean square of that + epsilon) + beta."""

    x: str
    centred: bool
    epsilon: float
    gamma: np.ndarray | float = 1.0
    beta: np.ndarray | float = 0.0


def fuse_norms(editor: Editor) -> Iterator[Match]:
    unreached = {node.output[0]: node.name or node.output[0] for node in editor.nodes(*_NORM_OPS)}
    yield from each_layer(editor, "norm", partial(_fuse_norm, unreached))
    yield from (Match(key, None, "it feeds no quantized layer directly", kind="norm") for key in unreached.values())


def _fuse_norm(unreached: dict[str, str], editor: Editor, layer: QuantizedNode) -> bool:
    terms = Terms(editor, layer)
    if layer.op.fusion.prologue != PLAIN or not (norm := _scaled(terms, layer.node.input[0], unreached)):
        return False
    region = terms.region(norm.x)
    with np.errstate(over="ignore"):
        gamma, beta = (np.broadcast_to(v, layer.k).astype(terms.dtype) for v in (norm.gamma, norm.beta))
    if not np.isfinite([gamma, beta]).all():
        raise Declined(f"its scale or bias is not finite in {terms.dtype}")
    if beta.any() and not norm.centred:
        raise Declined("it is an RMSNorm with a bias, which no fused op has")
    check_fusable(layer, Fusion(LAYER_NORM if norm.centred else RMS_NORM))
    _fuse(editor, layer, norm, region, {"gamma": gamma, "beta": beta})
    return True


def _fuse(editor: Editor, layer: QuantizedNode, norm: _Norm, region: Region, arrays: dict[str, np.ndarray]) -> None:
    node, prologue = layer.node, LAYER_NORM if norm.centred else RMS_NORM
    values = {"x": region.x, "sum": region.x, "transformed": node.input[0]}
    emits: Literal["sum", "transformed"] | None = "transformed" if editor.is_needed(node.input[0], [node]) else None
    add = editor.made_by(region.x, node, "Add")
    sum_is_needed = editor.is_needed(region.x, region.nodes)
    if add and is_residual(editor, add) and not (emits and sum_is_needed):  # a node has one spare output
        values["x"], values["addend"] = add.input
        emits = "sum" if sum_is_needed else emits
        editor.stand_in(region.x, values["x"])
    editor.stand_in(node.input[0], values["x"])
    editor.freeze(region.inputs)
    values |= {role: editor.store(f"{layer.key}.{role}", arrays[role]) for role in prologue.stored}
    convert(editor, layer, Fusion(prologue, "addend" in values, emits), values, epsilon=norm.epsilon)


def _scaled(terms: Terms, name: str, unreached: dict[str, str]) -> _Norm | None:
    """Read a value as a norm, with any constant factors and terms after it."""
    gamma, beta, k = np.ones(1), np.zeros(1), terms.layer.k
    for _ in range(_MOST_FACTORS):
        if node := terms.node(name, *_NORM_OPS):
            unreached.pop(node.output[0], None)
        if norm := _as_one_op(terms, node) if node else _spelled_out(terms, name):
            return _Norm(norm.x, norm.centred, norm.epsilon, gamma * norm.gamma, beta + gamma * norm.beta)
        if found := terms.with_constant(name, "Add", k):
            name, beta = found[0], beta + gamma * found[1]
        elif found := terms.with_constant(name, "Mul", k):
            name, gamma = found[0], gamma * found[1]
    return None


def _as_one_op(terms: Terms, node: NodeProto) -> _Norm:
    options, given = attributes(node), [terms.array(value, terms.layer.k) for value in node.input[1:] if value]
    arrays = [array for array in given if array is not None]
    if len(arrays) < len(given):
        raise Declined("its scale or bias is not a constant with one number for each column")
    if not terms.editor.shapes.is_last_axis(options.get("axis", -1), node.input[0]):
        raise Declined(_OTHER_AXES)
    return _Norm(node.input[0], node.op_type == _NORM_OPS[0], options.get("epsilon", _DEFAULT_EPSILON), *arrays)


def _spelled_out(terms: Terms, name: str) -> _Norm | None:
    for value, variance in _over_a_root(terms, name):
        mean_square, epsilon = terms.with_constant(variance, "Add") or (variance, np.zeros(1))
        if (square := _mean_of(terms, mean_square)) and (squared := _square_of(terms, square)):
            (x, centred), (other, also_centred) = _uncentred(terms, value), _uncentred(terms, squared)
            if terms.origin(x) == terms.origin(other) and centred == also_centred:
                return _Norm(x, centred, float(epsilon[0]))
        if terms.node(mean_square, "ReduceMean"):
            raise Declined("it doesn't divide by the root mean square of the same value" if square else _OTHER_AXES)
    return None


def _over_a_root(terms: Terms, name: str) -> list[tuple[str, str]]:
    """List the ways to read a value as a / sqrt(b)."""
    if (division := terms.node(name, "Div")) and (root := _root_of(terms, division.input[1])):
        return [(division.input[0], root)]
    product = terms.node(name, "Mul")
    orders = [product.input, product.input[::-1]] if product else []
    return [(value, root) for value, factor in orders if (root := _inverse_root_of(terms, factor))]


def _inverse_root_of(terms: Terms, name: str) -> str | None:
    node = terms.node(name, "Reciprocal", "Div")
    if node and (len(node.input) == 1 or terms.number(node.input[0]) == 1):
        return _root_of(terms, node.input[-1])
    return _base_of(terms, name, -0.5)


def _root_of(terms: Terms, name: str) -> str | None:
    return root.input[0] if (root := terms.node(name, "Sqrt")) else _base_of(terms, name, 0.5)


def _square_of(terms: Terms, name: str) -> str | None:
    if (product := terms.node(name, "Mul")) and len(set(map(terms.origin, product.input))) == 1:
        return product.input[0]
    return _base_of(terms, name, 2)


def _base_of(terms: Terms, name: str, exponent: float) -> str | None:
    power = terms.node(name, "Pow")
    return power.input[0] if power and terms.number(power.input[1]) == exponent else None


def _mean_of(terms: Terms, name: str) -> str | None:
    mean = terms.node(name, "ReduceMean")
    return mean.input[0] if mean and terms.editor.shapes.reduces_last_axis(mean) else None


def _uncentred(terms: Terms, name: str) -> tuple[str, bool]:
    """Return x and True for x - mean(x), and otherwise the value itself and False."""
    difference = terms.node(name, "Sub")
    x = difference and _mean_of(terms, difference.input[1])
    if difference and x and terms.origin(x) == terms.origin(difference.input[0]):
        return x, True
    return name, False
