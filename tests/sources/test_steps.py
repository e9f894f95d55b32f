"""Calibrating and comparing decoders by running them as they are used."""

import numpy as np
import pytest
from support.folders import HEADS, TEXT, WIDTH, encoder_decoder, genai_decoder
from support.graphs import Builder, K, N, chain, run

import mixq_onnx
from mixq_onnx import MixQError
from mixq_onnx.data.dataset import Columns
from mixq_onnx.sources.locate import locate
from mixq_onnx.sources.samples import Samples
from mixq_onnx.support.progress import silent

OWN, CROSS = "past_key_values.0.decoder.key", "past_key_values.0.encoder.key"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    return tmp_path / "text.txt"


def feeds_for(model, graph, text):
    samples = Samples(locate(model), text, Columns(), None, 1, None, silent)
    return samples.feeds(graph, samples.models[graph], silent)


def test_each_cached_step_gets_what_the_step_before_it_gave(tmp_path, text):
    graph = encoder_decoder(tmp_path / "t5") / "decoder_with_past_model.onnx"
    feeds = list(feeds_for(graph, graph.name, text))  # The file alone finds the encoder beside it.
    assert (len(feeds), feeds[0][OWN].shape[2], feeds[0][CROSS].shape[2]) == (64, 1, 8)
    for (logits, present), following in zip(run(graph, feeds[:-1]), feeds[1:], strict=True):
        np.testing.assert_allclose(following[OWN], present, atol=1e-5)
        assert following["input_ids"].item() == logits.argmax()


def test_a_folder_is_calibrated_in_every_graph_and_branch(tmp_path, text):
    source, output = encoder_decoder(tmp_path / "t5"), tmp_path / "out"
    result = mixq_onnx.quantize(source, output, calib=text, samples=2, quantize_head=True)
    assert [len(graph.layers) for graph in result.graphs.values()] == [1, 4, 3, 7]
    assert {layer.scheme for graph in result.graphs.values() for layer in graph.layers} == {"w8a8"}
    comparison = mixq_onnx.compare(source, output, text, samples=1)
    assert comparison.passed
    assert {"encoder_model: last_hidden_state", "decoder_with_past_model: logits"} < comparison.outputs.keys()
    assert [each.prompt for each in comparison.continuations] == ["a b c d e f"]


@pytest.mark.parametrize(
    ("removed", "cause"),
    [(["encoder_model.onnx"], "reaches it through encoder_model.onnx"), (["config.json"], "decoder_start_token_id")],
)
def test_a_decoder_is_never_calibrated_on_an_empty_encoder_cache(removed, cause, tmp_path, text):
    source = encoder_decoder(tmp_path / "t5")
    for name in removed:
        (source / name).unlink()
    with pytest.raises(MixQError, match=cause):
        mixq_onnx.quantize(source / "decoder_with_past_model.onnx", calib=text)


def test_the_head_size_comes_from_the_graph_where_no_configuration_tells_it(tmp_path, text):
    source = genai_decoder(tmp_path / "genai")
    (source / "genai_config.json").unlink()
    (feed,) = feeds_for(source, "model.onnx", text)
    assert {cache.shape[-1] for name, cache in feed.items() if name.startswith("past")} == {WIDTH // HEADS}
    result = mixq_onnx.quantize(source, tmp_path / "out", calib=text)
    assert (len(result.layers), result.warnings) == (3, ())
    assert len(mixq_onnx.compare(source, tmp_path / "out", text).continuations) == 3


def test_a_layer_that_saw_only_zeros_gets_a_note():
    result = mixq_onnx.quantize(chain(), calib=[{"x": np.zeros((4, 64))}])
    assert "Calibration gave only zeros to layer 'fc0'," in " ".join(result.notes)


def test_a_layer_whose_input_is_zero_for_any_sample_gets_none():
    b = Builder()
    zeros = b.op("ConstantOfShape", b.op("Shape", "x"))
    b.op("Add", b.linear(zeros, name="idle"), b.linear("x"), out="y")
    source = b.model({"x": ["rows", K]}, {"y": ["rows", N]})
    result = mixq_onnx.quantize(source, calib=[{"x": np.ones((4, K))}], quantize_head=True)
    assert (len(result.layers), result.notes) == (2, ())
