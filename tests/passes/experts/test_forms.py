"""Each form of a mixture of experts becomes the neutral node, which computes what ONNX Runtime does for the source."""

import numpy as np
import pytest
from onnx import ValueInfoProto, helper, numpy_helper
from support.gpu import needs_gpu
from support.graphs import error, info, run, samples
from support.mixtures import HIDDEN, gathered_model, moe_model

from mixq_onnx.execution.cpu import open_session
from mixq_onnx.execution.cuda import measured_session
from mixq_onnx.graph.experts import float_mixtures
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.ops.builder import Builder
from mixq_onnx.passes.experts.moe_op import sparse_mixer
from mixq_onnx.passes.experts.spell import spell_float_experts
from mixq_onnx.passes.experts.take import take_experts
from mixq_onnx.plugins.launch.cases import row_errors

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
    assert not taken(source).notes
    assert "CUDA kernel takes them from the other half" in taken(other).notes[0]
    assert error(run(source, feeds), run(spell_float_experts(taken(other).model).to_proto(), feeds)) < 1e-4


def test_the_sparse_mixer_gives_the_shares_that_phi_has():
    torch, phi = map(pytest.importorskip, ("torch", "transformers.models.phimoe.modeling_phimoe"))
    logits = np.random.default_rng(0).normal([[3]] * 100 + [[-3]] * 100, 0.2, (200, 8)).astype(np.float32)
    b = Builder(17)
    outputs = [ValueInfoProto(name=name) for name in sparse_mixer(b, "logits")]
    graph = helper.make_graph(b.nodes, "router", [info("logits", [None, 8])], outputs)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    expected = [x.numpy() for x in phi.sparsemixer(torch.from_numpy(logits), jitter_eps=0.01, training=False)]
    assert 0.1 < (expected[0] < 1).mean() < 0.9
    ((shares, ids),) = run(model, [{"logits": logits}])
    assert np.array_equal(ids, expected[1])
    assert shares == pytest.approx(expected[0], abs=1e-5)


@needs_gpu
@pytest.mark.parametrize(
    "options",
    [
        {"swiglu_fusion": 2, "activation_type": "geglu"},
        {"swiglu_fusion": 0, **CLAMPED},
        {"use_sparse_mixer": 1, "normalize_routing_weights": 0, "experts": 8},
        {"activation_type": "geglu"},
        {**PLAIN, "activation_type": "relu2"},
        {**PLAIN, "activation_type": "gelu", "third": True, "biased": False},
    ],
    ids=str,
)
def test_the_forms_that_only_cuda_has_are_read_as_its_kernel_computes_them(options):
    """SwiGLU in two halves is left out, since that kernel swaps them."""
    source, (feed,) = moe_model(dtype=np.float16, **options), samples(1, 40, HIDDEN, count=1, dtype=np.float16)
    (expected,), (actual,) = (x.run(None, feed) for x in (measured_session(load_model(source)), open_session(source)))
    assert np.quantile(row_errors(actual, expected.astype(np.float32)), 0.9) < 0.01  # Rounding may reroute a token.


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
        (lambda: moe_model(swiglu_limit_after_activation=1), "after_activation is not supported"),
        (lambda: moe_model(use_sparse_mixer=1, k=3), "doesn't pick two"),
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
