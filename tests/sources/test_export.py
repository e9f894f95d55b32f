"""A folder with no ONNX file is exported from its safetensors."""

import os
import shutil

import onnx
import pytest
import torch
import transformers
from support.feeds import ids_of, save_tokenizer
from support.graphs import chain, run

import mixq_onnx
from mixq_onnx.sources import exporting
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
    monkeypatch.setattr(exporting, "export_checkpoint", None)
    ids = torch.tensor([ids_of("a b c")])
    feed = {"input_ids": ids, "attention_mask": ids.sign(), "token_type_ids": (ids > 4).long()}
    ((logits,),) = run(locate(folder).graphs["model.onnx"], [{name: value.numpy() for name, value in feed.items()}])
    assert logits == pytest.approx(model(**feed).logits.detach().numpy(), abs=1e-5)


def test_a_head_with_no_weights_is_not_exported_at_random(checkpoint):
    config = checkpoint[1] / "config.json"
    config.write_text(config.read_text().replace("ForSequenceClassification", "ForQuestionAnswering"))
    with pytest.raises(mixq_onnx.MixQError, match="its weights lack 'qa_outputs"):
        locate(checkpoint[1])


@pytest.fixture
def exports(checkpoint, monkeypatch):
    """Stand in for the slow exporter, and count its calls."""
    calls = []

    def export(source, task, folder):
        calls.append(source)
        for graph in ("encoder_model.onnx", "decoder_model.onnx"):
            onnx.save(chain(len(calls)), folder / graph, save_as_external_data=True, location=f"{graph}.data")

    monkeypatch.setattr(exporting, "export_checkpoint", export)
    return calls


def test_the_cache_goes_by_content(checkpoint, exports, tmp_path):
    weights, first = checkpoint[1] / "model.safetensors", locate(checkpoint[1]).graphs
    assert locate(shutil.copytree(checkpoint[1], tmp_path / "copy")).graphs == first
    status, content = weights.stat(), bytearray(weights.read_bytes())
    content[len(content) // 2] ^= 1
    weights.write_bytes(content)
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert (locate(checkpoint[1]).graphs != first, len(exports)) == (True, 2)


@pytest.mark.parametrize("name", ["decoder_model.onnx", "decoder_model.onnx.data", "mixq_manifest.json"])
@pytest.mark.parametrize("damage", [os.unlink, lambda file: os.truncate(file, 9)], ids=["deleted", "cut off"])
def test_an_entry_that_is_not_whole_is_exported_again(name, damage, checkpoint, exports):
    graphs = locate(checkpoint[1]).graphs
    damage(graphs["encoder_model.onnx"].with_name(name))
    assert [locate(checkpoint[1]).graphs for _ in range(2)] == [graphs, graphs]
    assert len(exports) == 2
    onnx.checker.check_model(onnx.load(graphs["decoder_model.onnx"]))


def test_a_checkpoint_stays_the_source_of_the_output_inside_it_after_more_training(checkpoint, exports):
    model, folder = checkpoint
    for _ in range(2):
        mixq_onnx.quantize(folder, folder / "int8", scheme="w8a16", quantize_head=True)
        model.classifier.bias.data += 1
        model.save_pretrained(folder)
    assert len(exports) == 2
    with pytest.raises(mixq_onnx.MixQError, match="would overwrite the input"):
        mixq_onnx.quantize(folder, folder, scheme="w8a16")
