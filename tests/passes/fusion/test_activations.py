import math

import numpy as np
import pytest
from support.fusing import X, Y, fused_ops, gelu, number, silu
from support.graphs import Builder, K, N


def tanh_gelu(b, x, cubic=0.044715):
    inner = b.op("Add", x, b.op("Mul", b.op("Pow", x, number(b, 3)), number(b, cubic)))
    gate = b.op("Add", b.op("Tanh", b.op("Mul", inner, number(b, math.sqrt(2 / math.pi)))), number(b, 1))
    return b.op("Mul", b.op("Mul", x, number(b, 0.5)), gate)


def factored_gelu(b, x):
    """As BLOOM writes it."""
    square = b.op("Add", number(b, 1), b.op("Mul", b.op("Mul", number(b, 0.044715), x), x))
    gate = b.op("Add", number(b, 1), b.op("Tanh", b.op("Mul", b.op("Mul", number(b, 0.79788456), x), square)))
    return b.op("Mul", b.op("Div", gate, number(b, 2)), x)


SPELLINGS = {
    "erf": ("Gelu", gelu),
    "op": ("Gelu", lambda b, x: b.op("Gelu", x)),
    "tanh op": ("GeluTanh", lambda b, x: b.op("Gelu", x, approximate="tanh")),
    "tanh": ("GeluTanh", tanh_gelu),
    "factored": ("GeluTanh", factored_gelu),
    "ReLU": ("Relu", lambda b, x: b.op("Relu", x)),
    "SiLU": ("Silu", silu),
}
NEAR_MISSES = {
    "slope": lambda b, x: gelu(b, x, root=1.4),
    "factor": lambda b, x: gelu(b, x, half=0.6),
    "factor for each column": lambda b, x: gelu(b, x, half=np.linspace(0.5, 1, K)),
    "cubic term": lambda b, x: tanh_gelu(b, x, cubic=0.045),
    "twice ReLU": lambda b, x: b.op("Mul", b.op("Relu", x), number(b, 2)),
    "GELU gated by another value": lambda b, x: b.op("Mul", gelu(b, x), b.op("Tanh", x)),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("name", SPELLINGS)
def test_every_spelling_fuses(name, dtype):
    b, (kind, activation) = Builder(dtype), SPELLINGS[name]
    b.linear(activation(b, "x"), out="y")
    assert fused_ops(b.model({"x": X}, {"y": Y}, opset=20, ir_version=9)) == [f"Q_{kind}"]


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_stay(name):
    b = Builder()
    b.linear(NEAR_MISSES[name](b, "x"), out="y")
    assert fused_ops(b.model({"x": X}, {"y": Y}))[-1] == "Q"


@pytest.mark.parametrize("position", [1, -1], ids=["erf", "result"])
def test_a_gelu_that_is_needed_elsewhere_stays(position):
    b = Builder()
    result = gelu(b, "x")
    needed = b.nodes[position].output[0]
    b.linear(result, out="y")
    assert fused_ops(b.model({"x": X}, {"y": Y, needed: X}))[-1] == "Q"


@pytest.mark.parametrize("up_first", [False, True])
def test_swiglu_takes_gate_and_up_from_one_node(up_first):
    b = Builder()
    gate, up = [b.linear("x"), b.linear("x")][:: -1 if up_first else 1]
    b.op("Add", "x", b.linear(b.op("Mul", up, silu(b, gate)), N, K), out="y")
    assert fused_ops(b.model({"x": X}, {"y": X})) == ["Q", "Q_SwiGluResidual"]


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_but_relu_fuses_with_a_gate(name):
    b, (kind, activation) = Builder(), SPELLINGS[name]
    b.linear(b.op("Mul", activation(b, b.linear("x")), b.linear("x")), N, K, out="y")
    expected = {"Gelu": "Q_GeGlu", "GeluTanh": "Q_GeGluTanh", "Silu": "Q_SwiGlu", "Relu": "Q"}[kind]
    assert fused_ops(b.model({"x": X}, {"y": X}, opset=20, ir_version=9))[-1] == expected


def test_swiglu_leaves_the_gate_for_another_reader():
    b = Builder()
    b.linear(b.op("Mul", silu(b, b.linear("x", out="gate")), b.linear("x")), N, K, out="y")
    assert fused_ops(b.model({"x": X}, {"y": X, "gate": Y})) == ["Q", "Split", "Q_SwiGlu"]


def test_gate_and_up_are_merged_apart_from_other_readers_of_their_input():
    b = Builder()
    b.linear("x", out="q"), b.linear("x", out="k")
    b.linear(b.op("Mul", silu(b, b.linear("x")), b.linear("x")), N, K, out="y")
    assert fused_ops(b.model({"x": X}, {"y": X, "q": Y, "k": Y})) == ["Q", "Split", "Q", "Q_SwiGlu"]


@pytest.mark.parametrize(("halves", "last"), [(["gate", "up"], "Q_SwiGlu"), (["up", "gate"], "Q")])
def test_a_models_own_gate_and_up_layer(halves, last):
    b = Builder()
    b.op("Split", b.linear("x", K, 2 * N), axis=2, out=halves)
    b.linear(b.op("Mul", silu(b, "gate"), "up"), N, K, out="y")
    assert fused_ops(b.model({"x": X}, {"y": X}))[-1] == last


@pytest.mark.parametrize(("shift", "step", "last"), [(0, 1, "Q_SwiGlu"), (-1, 1, "Q"), (0, -1, "Q")])
def test_halves_that_are_sliced_off(shift, step, last):
    """As the TorchScript exporter writes `chunk`."""
    b = Builder()
    whole, axis = b.linear("x", K, 2 * N), b.ints([-1])
    half = b.op("Div", b.op("Add", b.op("Gather", b.op("Shape", whole), axis), b.ints([1])), b.ints([2]))
    gate = b.op("Slice", whole, b.ints([0]), half, axis)
    up = b.op("Slice", whole, b.ints([N + shift]), b.ints([N + shift + N * step]), axis, b.ints([step]))
    b.linear(b.op("Mul", up, silu(b, gate)), N, K, out="y")
    assert fused_ops(b.model({"x": X}, {"y": X}))[-1] == last


def test_halves_along_another_axis_stay():
    b = Builder()
    b.op("Split", "x", axis=0, out=["gate", "up"])
    b.linear(b.op("Mul", silu(b, "gate"), "up"), out="y")
    assert fused_ops(b.model({"x": [6, K]}, {"y": [3, N]}))[-1] == "Q"


@pytest.mark.parametrize("kind", ["narrow up", "another input", "no gate factor"])
def test_near_misses_of_swiglu_stay(kind):
    b = Builder()
    gate = b.linear("x")
    up = b.linear("r" if kind == "another input" else "x", K, 1 if kind == "narrow up" else N)
    b.linear(b.op("Mul", b.op("Sigmoid", gate) if kind == "no gate factor" else silu(b, gate), up), N, K, out="y")
    assert fused_ops(b.model({"x": X, "r": X}, {"y": X}))[-1] == "Q"
