"""A feed may set an input that has a default."""

import numpy as np
import onnxruntime as ort
import pytest
from support.graphs import Builder, K, N, check, error, info, run, samples

import mixq_onnx
from mixq_onnx import MixQError
from mixq_onnx.inspection import TO_BE_QUANTIZED, inspect_model


def tunable():
    """Return a model whose defaults sit where passes fold constants: a norm's gain, a weight and a bias."""
    b = Builder()
    normed = b.op(
        "LayerNormalization", b.op("Mul", "x", b.constant(np.float32(1), "strength")), b.weight(K, name="gain")
    )
    hidden = b.op("Add", b.linear(normed, K, K), b.weight(K, name="bias"))
    b.op("Add", b.linear(hidden), b.op("MatMul", hidden, b.weight(K, N, name="adapter")), out="y")
    inputs = {"x": ["rows", K], "strength": [], "gain": [K], "bias": [K], "adapter": [K, N]}
    return b.model(inputs, {"y": ["rows", N]})


def settings(seed):
    b = Builder(seed=seed)
    return {"strength": np.float32(-seed), "gain": b.values(K), "bias": b.values(K), "adapter": b.values(K, N)}


@pytest.mark.parametrize("options", [{}, {"dtype": "fp16"}, {"scheme": "fp8"}, {"effort": "high"}], ids=str)
def test_an_input_that_a_sample_sets_stays_an_input_with_its_default(options, tmp_path):
    source, calib = tunable(), [*samples(9, K), *samples(9, K, **settings(1))]
    unseen = [*samples(9, K, count=1, seed=2), *samples(9, K, count=1, seed=3, **settings(2))]
    result = check(source, calib, unseen, layers=2, tolerance=0.08, **options)
    assert result.model.graph.input == source.graph.input
    (native,) = mixq_onnx.export_native(result.model, tmp_path / "native.onnx").files
    assert error(run(source, unseen), run(native, unseen)) < 0.08


def test_one_file_of_samples_may_set_it(tmp_path):
    np.savez(tmp_path / "calib.npz", x=np.stack([feed["x"] for feed in samples(9, K)]), strength=np.float32(2))
    check(tunable(), tmp_path / "calib.npz", samples(9, K, strength=np.float32(3)), layers=2)


@pytest.mark.parametrize("seeds", [(), (2, 3)], ids=["left out", "set"])
def test_compare_feeds_it_to_both_models_and_to_their_layers(seeds):
    source, unseen = tunable(), samples(9, K, count=1, seed=2)
    unseen += [feed for seed in seeds for feed in samples(9, K, count=1, **settings(seed))]
    quantized = mixq_onnx.quantize(source, calib=samples(9, K, **settings(1))).model
    comparison = mixq_onnx.compare(source, quantized, unseen, layers=True)
    differences = [a[0] - b[0] for a, b in zip(run(source, unseen), run(quantized, unseen), strict=True)]
    assert comparison.outputs["y"].max_error == pytest.approx(np.abs(differences).max(), rel=0.01)
    assert [max(layer.own_error, layer.accumulated_error) < 0.03 for layer in comparison.layers] == [True, True]


@pytest.mark.parametrize("calib", [None, samples(9, K)], ids=["no data", "samples that leave it out"])
@pytest.mark.parametrize("options", [{}, {"dtype": "fp16"}], ids=str)
def test_it_stays_an_input_though_no_sample_sets_it(calib, options):
    source, unseen = tunable(), [*samples(9, K, count=1, seed=2), *samples(9, K, count=1, seed=3, **settings(2))]
    result = check(source, calib, unseen, layers=2, scheme="w8a16", **options)
    assert result.model.graph.input == source.graph.input
    assert result.probes == 4
    assert result.notes[0].startswith("A feed may set 'adapter'")
    assert [row.state for row in inspect_model(source).rows].count(TO_BE_QUANTIZED) == 2


@pytest.mark.parametrize("weights_are_listed", [False, True])
def test_an_adapter_of_any_rank_is_set_through_onnx_runtime(weights_are_listed):
    b = Builder()
    down, up = b.constant(np.zeros((K, 0), np.float32), "down"), b.constant(np.zeros((0, N), np.float32), "up")
    b.op("Add", b.op("MatMul", "x", b.weight(K, N, name="w")), b.op("MatMul", b.op("MatMul", "x", down), up), out="y")
    inputs = {"x": ["rows", K], "down": [K, "rank"], "up": ["rank", N]} | ({"w": [K, N]} if weights_are_listed else {})
    source = b.model(inputs, {"y": ["rows", N]})
    unseen = [*samples(9, K, count=1), *samples(9, K, count=1, down=b.values(K, 4), up=b.values(4, N))]
    session = ort.InferenceSession(check(source, samples(9, K), unseen).model.SerializeToString())
    assert {value.name for value in session.get_overridable_initializers()} == {"down", "up"}


def listing_every_weight(ir_version=8):
    source = tunable()
    source.ir_version, listed = ir_version, {value.name for value in source.graph.input}
    source.graph.input.extend(info(t.name, t.dims) for t in source.graph.initializer if t.name not in listed)
    return source


@pytest.mark.parametrize("ir_version", [3, 8])
def test_an_export_that_lists_every_weight_is_quantized_with_a_note(ir_version):
    result = check(listing_every_weight(ir_version), samples(9, K), layers=3)
    assert result.notes[0].startswith("The source lists its weights as inputs")


@pytest.mark.parametrize("name", ["gain", "bias", "adapter"])
def test_compare_refuses_to_set_a_default_that_was_folded(name):
    quantized = mixq_onnx.quantize(listing_every_weight(), calib=samples(9, K)).model
    with pytest.raises(MixQError, match=f"has no input '{name}', which the samples set"):
        mixq_onnx.compare(listing_every_weight(), quantized, samples(9, K, **{name: settings(2)[name]}))
