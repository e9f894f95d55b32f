"""Without --task, the task is worked out from the folder. Nothing here is exported."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from mixq_onnx import MixQError
from mixq_onnx.data.settings import local_files
from mixq_onnx.sources.checkpoints import fetch_checkpoint
from mixq_onnx.sources.tasks import infer_task, task_named

WITH_HEAD, BARE = ("bert.embeddings.weight", "cls.bias"), ("embeddings.weight", "encoder.weight", "pooler.bias")
FEATURES = "feature-extraction"


def inferred(folder, architecture, weights=WITH_HEAD, files=None, **config):
    (folder / "config.json").write_text(json.dumps({"architectures": architecture and [architecture], **config}))
    save_file({name: np.zeros(1, np.float32) for name in weights}, folder / "model.safetensors")
    for name, text in (files or {}).items():
        (folder / name).write_bytes(text.encode())
    task, evidence = infer_task(fetch_checkpoint("model", [*local_files(folder)], folder.joinpath))
    return task.name, evidence


@pytest.mark.parametrize(
    ("architecture", "config", "task"),
    [
        ("ModernBertForMaskedLM", {}, "fill-mask"),
        ("XLMWithLMHeadModel", {}, "fill-mask"),
        ("BertForPreTraining", {}, FEATURES),
        ("Dinov2Model", {}, FEATURES),
        ("GPT2LMHeadModel", {}, "text-generation"),
        ("MarianMTModel", {"is_encoder_decoder": True}, "text2text-generation"),
        ("BartForSequenceClassification", {"is_encoder_decoder": True}, "text-classification"),
        ("WhisperForConditionalGeneration", {"is_encoder_decoder": True, "num_mel_bins": 80}, "speech2seq-lm"),
        ("VisionEncoderDecoderModel", {"is_encoder_decoder": True}, "image-to-text"),
        ("Wav2Vec2ForCTC", {"conv_kernel": [10]}, "automatic-speech-recognition"),
        ("Wav2Vec2ForSequenceClassification", {"conv_kernel": [10]}, "audio-classification"),
        ("DeiTForImageClassificationWithTeacher", {}, "image-classification"),
        ("DetrForObjectDetection", {"is_encoder_decoder": True}, "object-detection"),
        ("CLIPModel", {"text_config": {}, "vision_config": {}}, "zero-shot-image-classification"),
    ],
)
def test_the_architecture_tells_the_task(architecture, config, task, tmp_path):
    assert inferred(tmp_path, architecture, **config) == (task_named(task).name, f"its architecture is {architecture}")


@pytest.mark.parametrize("weights", [BARE, WITH_HEAD[:1]])
def test_a_head_that_was_not_saved_is_not_meant(weights, tmp_path):
    assert inferred(tmp_path, "MPNetForMaskedLM", weights) == (
        FEATURES,
        "its weights lack the head of MPNetForMaskedLM",
    )


@pytest.mark.parametrize(("is_tied", "task"), [(True, "text-generation"), (False, FEATURES)])
def test_a_tied_head_needs_no_weights(is_tied, task, tmp_path):
    assert inferred(tmp_path, "Qwen3ForCausalLM", ["embed_tokens.weight"], tie_word_embeddings=is_tied)[0] == task


@pytest.mark.parametrize(
    ("architecture", "card", "task"),
    [
        ("Qwen3ForCausalLM", "---\nlicense: mit\npipeline_tag: feature-extraction\n---\n", FEATURES),
        ("BertForMaskedLM", "\ufeff---\r\npipeline_tag: 'sentence-similarity'\r\n---\r\n", FEATURES),
        ("BertForMaskedLM", "# An example\npipeline_tag: feature-extraction\n", "fill-mask"),
        ("BertForSequenceClassification", "---\npipeline_tag: sentence-similarity\n---\n", "text-classification"),
        (None, "---\npipeline_tag: token-classification\n---\n", "token-classification"),
        (None, "", FEATURES),
    ],
)
def test_the_model_card_overrules_only_a_head_from_pretraining(architecture, card, task, tmp_path):
    assert inferred(tmp_path, architecture, files={"README.md": card})[0] == task


@pytest.mark.parametrize(
    ("architecture", "files", "task"),
    [
        ("Qwen3ForCausalLM", {}, FEATURES),
        (
            "BertForSequenceClassification",
            {"sentence_bert_config.json": '{"transformer_task": "sequence-classification"}'},
            "text-classification",
        ),
        ("BertForMaskedLM", {"config_sentence_transformers.json": '{"model_type": "SparseEncoder"}'}, "fill-mask"),
    ],
)
def test_sentence_transformers_says_what_it_loads(architecture, files, task, tmp_path):
    assert inferred(tmp_path, architecture, files={"modules.json": "[]", **files})[0] == task


def test_a_task_has_several_names_and_a_wrong_one_lists_them():
    assert {task_named(name).name for name in ("causal-lm", "text-generation-with-past")} == {"text-generation"}
    with pytest.raises(MixQError, match=r"--task features: no such task.*'feature-extraction'.*'text-to-image'"):
        task_named("features")


def test_damaged_weights_are_named(tmp_path):
    with pytest.raises(MixQError, match=r"model\.safetensors: can't be read as safetensors"):
        inferred(tmp_path, "BertForMaskedLM", files={"model.safetensors": "no table of tensors"})
