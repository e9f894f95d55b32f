"""Each form of a mixture of experts becomes the neutral node, which computes what ONNX Runtime does for the source."""

import numpy as np
import pytest
from onnx import numpy_helper
from support.graphs import error, run, samples
from support.mixtures import HIDDEN, gathered_model, moe_model

from mixq_onnx.graph.experts import float_mixtures
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.passes.experts.spell import spell_float_experts
from mixq_onnx.passes.experts.take import take_experts

CLAMPED = {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 1.5}
PLAIN = {"width": 1, "swiglu_fusion": 0}


def taken(source):
    return take_experts(prepare(load_model(source)))


def assert_same(source, activation, feeds):
    model = taken(source).model
    assert [mixture.prologue.name for mixture in float_mixtures(model)] == [activation]
    assert error(run(source, feeds), run(spell_float_experts(model).to_proto(), feeds)) < 1e-4


@pytest.mark.parametrize(
    ("options", "activation"),
    [
        ({}, "SwiGlu"),
        ({"normalize_routing_weights": 0, "biased": False, "k": 3}, "SwiGlu"),
        (CLAMPED, "ClampedSwiGlu"),
        ({**PLAIN, "activation_type": "relu"}, "Relu"),
        ({**PLAIN, "activation_type": "gelu", "k": 1}, "GeluTanh"),
        ({**PLAIN, "activation_type": "silu"}, "Silu"),
    ],
)
def test_the_moe_op_is_read_as_its_cpu_kernel_computes_it(options, activation):
    assert_same(moe_model(**options), activation, samples(2, 7, HIDDEN, count=1))


@pytest.mark.parametrize("third", [False, True])
def test_gates_may_come_first_or_have_a_weight_of_their_own(third):
    """The CPU has no kernel for these forms, so they are held against the interleaved one with the same numbers."""
    source, feeds = moe_model(), samples(1, 9, HIDDEN, count=1)
    other = moe_model(**({**PLAIN, "third": True, "activation_type": "silu"} if third else {"swiglu_fusion": 2}))
    (old,), (new,) = ([node for node in x.graph.node if node.op_type == "MoE"] for x in (source, other))
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in source.graph.initializer}
    for place in (2, 3):
        gate, up = (arrays[old.input[place]][:, start::2] for start in (0, 1))
        arrays[new.input[place]] = gate if third else np.concatenate([gate, up], 1)
        arrays |= {new.input[place + 4]: up} if third else {}
    for tensor in other.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(arrays[tensor.name], tensor.name))
    assert error(run(source, feeds), run(spell_float_experts(taken(other).model).to_proto(), feeds)) < 1e-4


@pytest.mark.parametrize("form", ["left", "right", "transposed", "einsum"])
def test_gathered_weights_are_read_in_each_form(form):
    assert_same(gathered_model(form), "SwiGlu", samples(7, HIDDEN, count=1))


def gelu(b, x):
    curve = b.op("Add", b.op("Erf", b.op("Div", x, b.number(2**0.5))), b.number(1))
    return b.op("Mul", b.op("Mul", x, b.number(0.5)), curve)


@pytest.mark.parametrize(
    ("curve", "gated", "activation"),
    [
        (gelu, True, "GeGlu"),
        (gelu, False, "Gelu"),
        (lambda b, x: b.op("Pow", b.op("Relu", x), b.number(2)), False, "ReluSquared"),
    ],
)
def test_an_activation_is_known_by_its_values(curve, gated, activation):
    assert_same(gathered_model(activation=curve, gated=gated), activation, samples(7, HIDDEN, count=1))


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        (lambda: moe_model(use_sparse_mixer=1), "use_sparse_mixer is not supported"),
        (lambda: moe_model(activation_type="identity"), "activation identity is not supported"),
        (lambda: moe_model(width=1), "don't fit together"),
        (lambda: gathered_model(activation=lambda b, x: b.op("Tanh", x)), "activation is none that we have"),
        (lambda: gathered_model(activation=lambda b, x: b.op("Softmax", x)), "activation is none that we have"),
        (
            lambda: gathered_model(activation=lambda b, x: b.op("Clip", x, b.number(0), b.number(900)), gated=False),
            "act",
        ),
        (lambda: gathered_model(sum_axis=0), "don't end in a weighted sum"),
    ],
)
def test_anything_else_is_declined_with_its_reason(source, reason):
    model, (match,), _ = taken(source())
    assert reason in match.reason
    assert not float_mixtures(model)
