"""A folder with no ONNX file is exported from its safetensors."""

import pytest
import torch
import transformers
from support.feeds import ids_of, save_tokenizer
from support.graphs import run

import mixq_onnx
from mixq_onnx.sources import pytorch
from mixq_onnx.sources.locate import locate

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 16}


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    monkeypatch.setenv("MIXQ_CACHE_DIR", str(tmp_path / "cache"))
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**SIZES)).eval()
    model.save_pretrained(tmp_path / "bert")
    save_tokenizer(tmp_path / "bert")
    return model, tmp_path / "bert"


def test_a_checkpoint_is_exported_once_and_gives_its_own_answers(checkpoint, tmp_path, monkeypatch):
    model, folder = checkpoint
    result = mixq_onnx.quantize(folder, tmp_path / "out", scheme="w8a16")
    assert sorted(file.name for file in result.files) == ["config.json", "model.onnx", "tokenizer.json"]
    monkeypatch.setattr(pytorch, "export_checkpoint", None)
    ids = torch.tensor([ids_of("a b c")])
    feed = {"input_ids": ids, "attention_mask": ids.sign(), "token_type_ids": (ids > 4).long()}
    ((logits,),) = run(locate(folder).graphs["model.onnx"], [{name: value.numpy() for name, value in feed.items()}])
    assert logits == pytest.approx(model(**feed).logits.detach().numpy(), abs=1e-5)


def test_a_head_with_no_weights_is_not_exported_at_random(checkpoint):
    config = checkpoint[1] / "config.json"
    config.write_text(config.read_text().replace("ForSequenceClassification", "ForQuestionAnswering"))
    with pytest.raises(mixq_onnx.MixQError, match="its weights lack qa_outputs"):
        locate(checkpoint[1])
