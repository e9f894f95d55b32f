"""The real MiniLM in fp16, on a padded batch of sentences that calibration didn't see."""

import numpy as np
import onnx
import pytest
from support.attending import fused
from tokenizers import Tokenizer

import mixq_onnx
from mixq_onnx.models.catalog import CALIBRATION, EVALUATION, MINILM, write_model
from mixq_onnx.support.hub import download

FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("minilm") / "source.onnx"
    write_model("minilm", path, dtype="fp16")
    return path


def padded_batch():
    tokenizer = Tokenizer.from_file(str(download(MINILM, "tokenizer.json")))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(EVALUATION.read_text().splitlines()[:8])
    batch = {name: np.array([getattr(row, field) for row in rows]) for name, field in FIELDS.items()}
    assert not batch["attention_mask"].all()
    return batch


def quantized(source, output, **options):
    """The result, and its pooled cosine."""
    result = mixq_onnx.quantize(source, output, calib=CALIBRATION, tokenizer=MINILM, samples=16, **options)
    return result, mixq_onnx.compare(source, output, [padded_batch()]).outputs["last_hidden_state"].pooled_cosine


def test_int8_attention(source, tmp_path):
    result, cosine = quantized(source, tmp_path / "int8.onnx", attention="int8")
    assert [block.op_type for block in result.attention] == ["MixQAttentionPackedBiasInt8"] * 6
    assert cosine >= 0.998


def test_without_padding_it_is_as_exact_and_builds(source, tmp_path):
    result, cosine = quantized(source, tmp_path / "unpadded.onnx", remove_padding=True)
    assert [block.op_type for block in result.attention] == ["MixQAttentionVarlen"] * 6
    assert cosine >= 0.999
    pytest.importorskip("tensorrt_rtx")
    shapes = [f"{name}:1x2:4x32:8x64" for name in FIELDS]
    engine = mixq_onnx.build(tmp_path / "unpadded.onnx", shapes=shapes, architectures=[89], tune=False)
    assert engine.plugin_layers == result.fusions.nodes + 6


def test_as_many_tokens_as_columns(source):
    model, batch = onnx.load(source), padded_batch()
    for value in (*model.graph.input, *model.graph.output):
        for dim, size in zip(value.type.tensor_type.shape.dim, (1, 384), strict=False):
            dim.dim_value = size
    feed = {name: np.pad(rows[:1], [(0, 0), (0, 384 - rows.shape[1])]) for name, rows in batch.items()}
    result = fused(model, [feed], 0.01, where=feed["attention_mask"] != 0, remove_padding=True)
    assert [block.op_type for block in result.attention] == ["MixQAttentionVarlen"] * 6
