"""A head whose input and weights mostly add one constant to all logits."""

import numpy as np
import pytest
from support.graphs import Builder, samples

import mixq_onnx

WIDTH, WORDS = 256, 2000


def model(offset):
    b = Builder()
    direction = offset * np.sign(b.values(WIDTH))
    hidden = b.op("Add", b.linear("x", WIDTH, WIDTH, name="fc"), b.constant(3 * direction))
    b.op(
        "MatMul",
        b.op("Identity", hidden),
        b.constant(b.values(WIDTH, WORDS) / 16 + direction[:, None] / 8),
        out="logits",
    )
    return b.model({"x": [1, "rows", WIDTH]}, {"logits": [1, "rows", WORDS]})


def quantized(source, **options):
    result = mixq_onnx.quantize(
        source, **(options if "stats" in options else {"calib": samples(1, 99, WIDTH), **options})
    )
    return result, mixq_onnx.compare(source, result.model, samples(1, 99, WIDTH, seed=2)).outputs["logits"].kl


def test_it_gets_float_activations_and_says_so():
    (result, kl), (asked, kl_as_asked) = (quantized(model(5), quantize_head=each) for each in (False, True))
    assert [layer.scheme for layer in result.layers] == ["w8a8", "w8a16"]
    assert any("float activations" in note for note in result.notes)
    assert asked.layers[1].scheme == "w8a8"
    assert kl < 0.6 * kl_as_asked


@pytest.mark.parametrize(("offset", "scheme"), [(0, "w8a8"), (5, "w8a16")])
def test_saved_statistics_tell_it_from_a_usual_head(offset, scheme, tmp_path):
    quantized(model(offset), save_stats=tmp_path / "stats")
    assert quantized(model(offset), stats=tmp_path / "stats")[0].layers[1].scheme == scheme
