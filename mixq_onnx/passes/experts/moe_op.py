"""This module reads ONNX Runtime's MoE op, which has its router's Softmax and TopK inside."""

from dataclasses import replace
from typing import Any

import numpy as np
from onnx import NodeProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.walk import attributes
from mixq_onnx.ops.builder import MICROSOFT, Builder
from mixq_onnx.ops.prologues import CLAMPED_SWIGLU, GATED, GELU_TANH, RELU, RELU_SQUARED, SILU, Prologue
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.experts.found import Found, Side, Stack

NO_LIMIT = float(np.finfo(np.float32).max)
_DEFAULTS: dict[str, Any] = {
    **{"k": 1, "normalize_routing_weights": 0, "activation_type": b"relu", "swiglu_fusion": 0, "use_sparse_mixer": 0},
    **{"activation_alpha": 1.0, "activation_beta": 0.0, "swiglu_limit": NO_LIMIT},
}
_CURVES = {b"relu": RELU, b"gelu": GELU_TANH, b"silu": SILU, b"relu2": RELU_SQUARED}
_FUSED_CURVES = {b"swiglu": SILU, b"geglu": GELU_TANH}
_ALL_GATES_FIRST = 2
_NEAR = 0.02  # The sparse mixer counts a logit that is within this share of a chosen one.


def is_moe_op(node: NodeProto) -> bool:
    return (node.domain, node.op_type) == (MICROSOFT, "MoE")


def is_swapped_on_cuda(node: NodeProto) -> bool:
    """Return whether ONNX Runtime 1.32's CUDA kernel takes the second half as the gate, against the definition."""
    options = _DEFAULTS | attributes(node)
    has_halves = any(node.input[6:7]) or options["swiglu_fusion"] == _ALL_GATES_FIRST
    return has_halves and options["activation_type"] in (b"swiglu", b"silu")


def read_moe_op(editor: Editor, node: NodeProto) -> Found:
    options = _DEFAULTS | attributes(node)
    if other := [name for name, value in options.items() if name not in _DEFAULTS and value]:
        raise Declined(f"its attribute {other[0]} is not supported")
    x, logits, *stored = [*node.input, *[""] * 8][:8]
    (first, second, third), biases = (
        [Stack.of(editor, name, rank) if name else None for name in stored[start::2]]
        for start, rank in ((0, 3), (1, 2))
    )
    if not (first and second) or not 0 < options["k"] <= first.shape[0]:
        raise Declined("it lacks a weight, or picks more experts than it has")
    if options["use_sparse_mixer"] and options["k"] != 2:
        raise Declined("its sparse mixer doesn't pick two experts")
    activation, clamp = _activation(options, has_third=third is not None)
    up = Side([first, third], biases[::2]) if third else Side([first], biases[:1])
    if activation.is_gated and not third and options["swiglu_fusion"] != _ALL_GATES_FIRST:
        halves = [range(start, first.dims[0], 2) for start in (0, 1)]
        bias = biases[0]
        up = Side([replace(first, rows=x) for x in halves], [bias and replace(bias, rows=x) for x in halves])

    def inputs(b: Builder) -> tuple[str, str, str]:
        if options["use_sparse_mixer"]:
            chosen, ids = sparse_mixer(b, b.fp32(logits))
            shares = b("Cast", chosen, to=first.element_type)
        elif options["normalize_routing_weights"]:
            chosen, ids = b.several(2, "TopK", logits, [options["k"]])
            shares = b("Softmax", chosen, axis=-1)
        else:  # In 16 bits, the Softmax would make ties of logits that differ.
            chosen, ids = b.several(2, "TopK", b("Softmax", b.fp32(logits), axis=-1), [options["k"]])
            shares = b("Cast", chosen, to=first.element_type)
        return b("Reshape", x, [-1, second.dims[0]]), ids, shares

    def output(b: Builder, y: str) -> str:
        return b("Reshape", y, b("Shape", x))

    return Found(node, up, Side([second], biases[1:2]), activation, options["k"], inputs, output, clamp)


def sparse_mixer(b: Builder, logits: str) -> tuple[str, str]:
    """Return the shares and the ids of Phi-3.5-MoE's two experts.

    Each share comes from a Softmax over the logits that are near its own. The second's leaves out the first expert.
    """
    chosen, ids = b.several(2, "TopK", logits, [2])
    every, own = b("Unsqueeze", logits, [1]), b("Unsqueeze", chosen, [2])
    below = b("Sub", own, every)  # [T,2,E]
    is_near = b("LessOrEqual", below, b("Mul", b("Max", b("Abs", every), own), _NEAR))
    numbers = b("Range", 0, b("Gather", b("Shape", logits), 1), 1)
    is_first = b("Equal", b("Unsqueeze", b("Slice", ids, [0], [1], [1]), [2]), numbers)
    counts = b("And", is_near, b("Not", b("And", is_first, [[False], [True]])))
    return b("Reciprocal", b("ReduceSum", b("Where", counts, b("Exp", b("Neg", below)), 0.0), [2], keepdims=0)), ids


def _activation(options: dict[str, Any], *, has_third: bool) -> tuple[Prologue, dict[str, float]]:
    """Return the activation and its attributes. A third weight gives what the activation of the first multiplies."""
    kind, limit = options["activation_type"], min(options["swiglu_limit"], NO_LIMIT)
    clamp = {"alpha": options["activation_alpha"], "beta": options["activation_beta"], "limit": limit}
    if kind == b"swiglu" and tuple(clamp.values()) != (1, 0, NO_LIMIT):
        return CLAMPED_SWIGLU, clamp
    curve = _FUSED_CURVES.get(kind) or _CURVES.get(kind)
    found = GATED.get(curve) if curve and (has_third or kind in _FUSED_CURVES) else curve
    if not found:
        raise Declined(f"its activation {kind.decode(errors='replace')} is not supported in this form")
    return found, {}
