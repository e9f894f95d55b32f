"""Tokenizers that have vocabulary files and no tokenizer.json."""

import json

import pytest
from support.feeds import text_inputs
from support.hub import NAME, serving_hub

from mixq_onnx import MixQError
from mixq_onnx.data import load_feeds
from mixq_onnx.data.dataset import Dataset
from mixq_onnx.data.settings import Settings

PIECES = ["a", "b", "A", "Ġ", "ab", "Ġab"]
BERT = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "ab", "a", "##b"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "text.txt").write_text("Ab ab")
    (tmp_path / "model").mkdir()
    return tmp_path / "model"


def save_bpe(folder, tokens):
    (folder / "vocab.json").write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
    (folder / "merges.txt").write_text("#version: 0.2\na b\nĠ ab\n", encoding="utf-8")


def ids(folder, tokenizer=None):
    data = Dataset(str(folder.parent / "text.txt"), settings=Settings.within(folder))
    return load_feeds(data, text_inputs(), tokenizer=tokenizer)[0]["input_ids"][0].tolist()


@pytest.mark.parametrize(
    ("special", "expected", "family"),
    [([], [2, 1, 5], "GPT-2"), (["<s>", "</s>"], [0, 4, 3, 7, 1], "RoBERTa")],
)
def test_a_vocabulary_with_merges(folder, special, expected, family, caplog):
    save_bpe(folder, [*special, *PIECES, "<|endoftext|>"])
    assert [ids(folder, named) for named in (None, folder, folder / "vocab.json")] == [expected] * 3
    assert f"read as {family}" in caplog.text


@pytest.mark.parametrize(("more", "expected"), [([], [2, 4, 4, 3]), (["A"], [2, 7, 6, 4, 3])], ids=["uncased", "cased"])
def test_a_list_of_word_pieces(folder, more, expected):
    (folder / "vocab.txt").write_bytes("\r\n".join(BERT + more).encode())
    assert ids(folder) == expected


def test_the_configuration_on_the_hub_says_how_text_is_split(folder, tmp_path, monkeypatch):
    save_bpe(folder, [*PIECES, "<|endoftext|>"])
    config = {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with serving_hub(monkeypatch, tmp_path / "cache") as hub:
        hub.push(folder)
        assert ids(folder, NAME) == ids(folder) == [3, 2, 1, 5]


def test_a_vocabulary_of_unknown_kind_is_never_guessed(folder):
    save_bpe(folder, [*PIECES, "b</w>"])
    with pytest.raises(MixQError, match=r"no vocabulary of GPT-2's .* tokenizer_config.json"):
        ids(folder)
    (folder / "merges.txt").unlink()
    with pytest.raises(MixQError, match=r"merges.txt: no such file"):
        ids(folder, folder / "vocab.json")
    with pytest.raises(MixQError, match="has no tokenizer"):
        ids(folder, folder)
