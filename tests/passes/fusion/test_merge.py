import numpy as np
import pytest
from support.fusing import X, Y, feed_for, fused_ops, layer_norm
from support.graphs import Builder, K, N, error, op_types, run

import mixq_onnx
from mixq_onnx.passes.fusion import merge

WIDTHS = {"q": N, "k": 7, "v": 12}


def qkv(b, x="x"):
    for name, width in WIDTHS.items():
        b.op("Add", b.linear(x, K, width, name=name), b.weight(width), out=name)
    return b.model({"x": X}, {name: [*X[:2], width] for name, width in WIDTHS.items()})


@pytest.mark.parametrize(
    "options",
    [
        *({"scheme": scheme} for scheme in ("w8a8", "w8a16", "fp8", "w4a16", "w4a8")),
        {"dynamic_outliers": True},
        {"effort": "high"},
    ],
    ids=str,
)
def test_merging_changes_no_result(options):
    source = qkv(Builder())
    feeds = [feed_for(source)]
    plain, merged = (mixq_onnx.quantize(source, calib=feeds, outliers=3, fuse=f, **options) for f in (False, True))
    assert op_types(merged.model) == [op_types(plain.model)[0], "Split"]
    assert error(run(plain.model, feeds), run(merged.model, feeds)) < 1e-6
    assert merged.layers == plain.layers


def test_layers_that_find_outliers_at_run_time_take_no_neighbours():
    b = Builder()
    source = qkv(b, layer_norm(b, "x"))
    ops = fused_ops(source, scheme="w8a8", dynamic_outliers=True, calib=[feed_for(source)])
    assert ops == ["LayerNormalization", "MixQLinearW8A8Dynamic", "Split"]


@pytest.mark.parametrize(("first", "second"), [({"scheme": "w4a16"}, {}), ({"outliers": 2}, {"outliers": 3})], ids=str)
def test_layers_that_are_stored_differently_stay_apart(first, second):
    b = Builder()
    source = qkv(b, layer_norm(b, "x"))
    partly = mixq_onnx.quantize(source, include="^q$", fuse=False, **{"scheme": "w8a16"} | first).model
    ops = fused_ops(partly, **second)
    assert [op.partition("_")[2] or op for op in ops] == ["LayerNormEmitsTransformed", "Q", "Split"]


def test_a_fused_model_takes_its_remaining_layers_later():
    b = Builder()
    source = qkv(b, layer_norm(b, "x"))
    partly = mixq_onnx.quantize(source, scheme="w8a16", exclude="^v$").model
    assert fused_ops(partly) == ["Q_LayerNormEmitsTransformed", "Split", "Q"]


@pytest.mark.parametrize(
    ("order", "axis", "expected"),
    [("ab", -1, ["Q"]), ("ab", 2, ["Q"]), ("ba", 2, ["Q", "Split", "Concat"]), ("ab", 1, ["Q", "Split", "Concat"])],
)
def test_a_concat_of_the_outputs_needs_no_split(order, axis, expected):
    b = Builder()
    b.linear("x", out="a"), b.linear("x", out="b")
    b.op("Concat", *order, axis=axis, out="y")
    assert fused_ops(b.model({"x": X}, {"y": [None] * 3})) == expected


def test_a_node_holds_a_limited_number_of_layers():
    b = Builder()
    outputs = {b.linear("x"): Y for _ in range(merge.MOST_LAYERS + 1)}
    assert fused_ops(b.model({"x": X}, outputs)) == ["Q", "Split", "Q"]


def test_a_node_holds_a_limited_number_of_weights(monkeypatch):
    monkeypatch.setattr(merge, "MOST_WEIGHTS", K * (WIDTHS["k"] + WIDTHS["v"]))
    assert fused_ops(qkv(Builder())) == ["Q", "Q", "Split"]


@pytest.mark.parametrize(("second", "expected"), [("ab", ["Q", "Split"] * 2), ("a", ["Q"] * 3), ("ac", ["Q"] * 4)])
def test_a_shared_weight_is_still_stored_once(second, expected):
    b = Builder()
    for name in sorted({"a", "b", *second}):
        b.weight(K, N, name=name)
    outputs = [b.op("MatMul", x, name) for x, names in (("x", "ab"), ("r", second)) for name in names]
    source = b.model({"x": X, "r": X}, dict.fromkeys(outputs, Y))
    assert fused_ops(source) == expected
    stored = mixq_onnx.quantize(source, scheme="w8a16").model.graph.initializer
    assert sum(np.prod(t.dims) for t in stored if t.name.endswith(".weight")) == K * N * len(source.graph.initializer)
