"""Chats as data, and tables whose only plain column is no text."""

import json

import pyarrow
import pytest
from pyarrow import parquet
from support.feeds import ids_of, save_tokenizer, text_inputs

from mixq_onnx import MixQError
from mixq_onnx.data import load_feeds
from mixq_onnx.data.dataset import Columns, Dataset
from mixq_onnx.data.settings import Settings

CHAT = [{"role": "user", "content": "a b"}, {"role": "assistant", "content": "c"}]
TEMPLATE = (
    "{{ bos_token }} {% for m in messages %}{% generation %}{{ 'i' if m.role == 'user' else 'j' }} {{ m.content }} "
    "{% endgeneration %}{% endfor %}{{ 'j' if add_generation_prompt }}"
)
CONFIG = {"chat_template": TEMPLATE, "bos_token": {"content": "[CLS]"}}


@pytest.fixture
def load(tmp_path):
    def load(rows, config=CONFIG, name="chats.jsonl", column=()):
        if rows is not None:
            (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
        save_tokenizer(tmp_path)
        data = Dataset(str(tmp_path / name), Columns.of(column), Settings.within(tmp_path))
        return load_feeds(data, text_inputs())

    return load


def tokens(feeds):
    return [feed["input_ids"][0].tolist() for feed in feeds]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        {"id": "chat one", "source": "the web", "messages": CHAT},
        {"id": "x", "conversations": [{"from": "Human", "value": "a b"}, {"from": "gpt", "value": "c"}]},
        {"messages": [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a b"}]}, CHAT[1]]},
        {"messages": json.dumps(CHAT)},
    ],
)
def test_a_chat_goes_through_the_template_and_starts_once(load, row):
    assert tokens(load([row])) == [ids_of("i a b j c")]


def test_a_question_gets_the_start_of_its_answer_and_any_column_can_be_named(load):
    assert tokens(load([{"chosen": CHAT[:1], "rejected": CHAT}], column="chosen")) == [ids_of("i a b j")]


def test_parquet_and_a_template_in_its_own_file(load, tmp_path):
    parquet.write_table(pyarrow.table({"id": ["x1"], "messages": [CHAT]}), tmp_path / "a.parquet")
    (tmp_path / "chat_template.jinja").write_text("{{ messages[1].content }} d")
    assert tokens(load(None, name="a.parquet")) == [ids_of("c d")]


def test_without_a_template_the_turns_are_plain_lines(load, caplog):
    (sample,) = load([{"id": "x", "messages": CHAT}], {}).samples
    assert sample.records[0].texts == ("user: a b\nassistant: c",)
    assert "no chat template" in caplog.text


@pytest.mark.parametrize(
    ("chat", "template", "cause"),
    [
        (CHAT, "{{ raise_exception('roles must alternate') }}", "line 1: .* roles must alternate"),
        (CHAT, "{{ messages.__class__.__mro__ }}", "unsafe"),
        (CHAT, "{% if %}", "chat template fails"),
        ([{"text": "a"}], TEMPLATE, 'line 1, message 1: a message has the strings "role"'),
    ],
)
def test_bad_chats_and_templates(load, chat, template, cause):
    with pytest.raises(MixQError, match=cause):
        load([{"messages": chat}], {"chat_template": template})


@pytest.mark.parametrize(
    "row",
    [
        {"id": "first one", "n": 1},
        {"docId": "abc", "n": 1},
        {"name": "5f2c-11ab", "n": 1},
        {"link": "https://example.com/a", "n": 1},
        {"source": "the web", "turns": [{"speaker": "one", "says": "a b c"}]},
    ],
)
def test_a_column_that_only_names_a_row_is_not_taken_for_its_text(load, row):
    with pytest.raises(MixQError, match="name the column that holds the text"):
        load([row])


def test_an_identifier_beside_the_text_is_passed_over(load):
    assert tokens(load([{"uuid": "abc", "body": "a b c", "tags": ["x"]}])) == [ids_of("a b c")]
