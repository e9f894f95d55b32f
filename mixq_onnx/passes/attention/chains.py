"""This module finds the nodes between the two products of attention, and those among them that add sinks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.walk import attributes, is_op
from mixq_onnx.ops.builder import is_mixq
from mixq_onnx.passes.base import Declined

_FARTHEST = 16  # nodes from the Softmax to either product
_MOST_HEADS = 4096


@dataclass(frozen=True)
class Chain:
    """In a chain, each node reads the first output of the one before it."""

    scores: tuple[NodeProto, ...]
    """From the product of Q and K to the Softmax."""
    weights: tuple[NodeProto, ...]
    """From the Softmax to the product with V."""
    aside: tuple[NodeProto, ...] = ()
    """Nodes that were taken out of the chain, since the op does their work."""


def chain_of(editor: Editor, softmax: NodeProto) -> Chain | None:
    """Return the chain, or None unless the Softmax lies between two products of activations, as attention does."""
    flow = editor.flow
    before = _path(editor, softmax, lambda node: (flow.producer[name] for name in node.input if name in flow.producer))
    after = _path(editor, softmax, lambda node: flow.readers[node.output[0]])
    return Chain(before[::-1], after) if before and after else None


def _path(
    editor: Editor, start: NodeProto, neighbours: Callable[[NodeProto], Iterable[NodeProto]]
) -> tuple[NodeProto, ...] | None:
    """Return the shortest way to a product of activations that passes no layer."""
    paths: list[tuple[NodeProto, ...]] = [(start,)]
    seen = {start.output[0]}
    for path in paths:
        for node in neighbours(path[-1]) if len(path) <= _FARTHEST else ():
            is_barrier = is_op(node, "Shape", "Softmax", "Gemm") or is_mixq(node.op_type)
            if is_op(node, "MatMul", "Einsum"):
                if not any(name in editor.constants for name in node.input):
                    return (*path, node)
            elif not is_barrier and node.output[0] not in seen:
                seen.add(node.output[0])
                paths.append((*path, node))
    return None


def without_sinks(editor: Editor, chain: Chain) -> tuple[Chain, np.ndarray | None]:
    """Return the chain without the steps that give the Softmax one more score and drop its weight, and that score.

    Subtracting each row's maximum first changes no weight, so that step goes too.
    """
    (*scores, softmax), weights, aside = chain.scores, list(chain.weights), []
    peak = editor.made_by(scores[-1].input[1], softmax, "ReduceMax") if is_op(scores[-1], "Sub") else None
    if peak and peak.input[0] == scores[-1].input[0] and editor.shapes.reduces_last_axis(peak):
        aside += [scores.pop(), peak]
    sinks = None
    if (cut := next((node for node in weights if _drops_last_column(editor, node)), None)) and _appends(editor, scores):
        sinks = _constant_behind(editor, scores[-1].input[1])
        aside += [scores.pop(), cut]
        weights.remove(cut)
    return Chain((*scores, softmax), tuple(weights), tuple(aside)), sinks


def sinks_by_head(sinks: np.ndarray, heads: int) -> np.ndarray:
    """Return [H], from sinks that broadcast to [B,H,Sq,1]."""
    if sinks.size != 1 and not (sinks.size == heads and sinks.shape[-3:] == (heads, 1, 1)):
        raise Declined("its sinks aren't one number for each head")
    return np.broadcast_to(sinks.ravel(), heads)


def _appends(editor: Editor, scores: list[NodeProto]) -> bool:
    """Return whether the last of these nodes puts something after the keys' scores, and keeps their four axes."""
    if not is_op(last := scores[-1], "Concat") or last.input[:-1] != scores[-2].output[:1]:
        return False
    return editor.shapes.rank(last.input[0]) == 4 and editor.shapes.is_last_axis(
        attributes(last)["axis"], last.input[0]
    )


def _drops_last_column(editor: Editor, node: NodeProto) -> bool:
    run = editor.shapes.integers.run_of(node) if is_op(node, "Slice") else None
    return run is not None and run[1:] == (0, -1) and editor.shapes.is_last_axis(run[0], node.input[0])


def _constant_behind(editor: Editor, name: str) -> np.ndarray:
    """Return the constant that a value repeats."""
    while (node := editor.flow.producer.get(name)) and name not in editor.constants:
        widens = is_op(node, "Cast") and attributes(node)["to"] == TensorProto.FLOAT
        if not (widens or is_op(node, "Expand", "Identity")):
            break
        name = node.input[0]
    if (array := editor.fixed_value(name, _MOST_HEADS)) is None:
        raise Declined("its sinks aren't a constant")
    return array
