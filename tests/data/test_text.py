import json

import numpy as np
import pytest
from onnx import TensorProto
from support.feeds import CLS, PAD, SEP, assert_same_feeds, declared, ids_of, save_tokenizer, text_inputs

from mixq_onnx import MixQError
from mixq_onnx.data import load_feeds

LINES = ["a b c", "d é", "e f g h"]
CLEAN = "\n".join(LINES)


@pytest.fixture
def load(tmp_path):
    def load(content=CLEAN, inputs=None, name="text.txt", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        options.setdefault("tokenizer", save_tokenizer(tmp_path))
        return load_feeds(tmp_path / name, inputs or text_inputs(), **options)

    return load


def rows(feeds, name="input_ids"):
    return [row for feed in feeds for row in feed[name].tolist()]


def test_each_line_is_a_sample(load, tmp_path):
    assert rows(load()) == [ids_of(line) for line in LINES]
    assert rows(load(tokenizer=tmp_path, samples=2)) == [ids_of(LINES[0]), ids_of(LINES[2])]


@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("windows.txt", "\ufeff" + "\r\n".join(LINES) + "\r\n"),
        ("mac.txt", "\r".join(LINES)),
        ("blank.txt", "\n \n" + " \t\n\n\n".join(LINES) + "\n\n"),
        ("objects.jsonl", "\ufeff" + "\r\n\r\n".join(json.dumps({"id": 1, "text": line}) for line in LINES)),
        ("strings.JSONL", "\n".join(json.dumps(line) for line in ["", *LINES])),
    ],
)
def test_text_as_people_save_it_equals_clean_text(load, name, content, window):
    assert_same_feeds(load(content, name=name, window=window), load(window=window))


def test_windows_are_evenly_spaced_and_never_overlap(load):
    assert rows(load(window=4, samples=3)) == [ids_of("a b"), ids_of("d é"), ids_of("g h")]
    assert rows(load(window=6, samples=50)) == [ids_of("a b c d"), ids_of("e f g h")]


def test_a_long_line_is_cut_and_a_long_file_is_sampled(load):
    assert [len(row) for row in rows(load("a " * 600))] == [256, 256, 94]
    assert sum(map(len, rows(load(("a " * 64 + "\n") * 1000)))) == 64 * 66
    assert len(load("a b\n" * 50_000, window=256)) == 16


def test_fixed_shapes_are_padded_and_masked(load):
    feeds = load(inputs=text_inputs(2, 6))
    assert rows(feeds)[:3] == [[*ids_of("a b c"), PAD], [*ids_of("d é"), PAD, PAD], ids_of("e f g h")]
    assert [sum(row) for row in rows(feeds, "attention_mask")] == [5, 4, 6, 5]


def test_a_fixed_length_without_a_mask_is_never_padded(load):
    assert rows(load(inputs=[declared("x.1", [1, 6], TensorProto.INT32)]), "x.1") == [
        ids_of("a b c d"),
        ids_of("e f g h"),
    ]


def test_masks_positions_and_the_empty_cache_are_filled_in(load):
    inputs = [
        declared("input_ids", ["batch", "length"], TensorProto.INT32),
        declared("attention_mask", ["batch", "total"], TensorProto.BOOL),
        declared("position_ids", ["batch", "length"]),
        declared("token_type_ids", ["batch", "length"]),
        declared("cache_position", ["length"]),
        declared("past_key_values.0.key", ["batch", 3, "past", 8], TensorProto.FLOAT16),
        declared("past_0", [2, None, 3, None, 8], TensorProto.FLOAT),
        declared("use_cache_branch", [1], TensorProto.BOOL),
        declared("decoder_input_ids", ["batch", "target"]),
    ]
    expected = {
        "input_ids": np.array([[CLS, 4, SEP]], np.int32),
        "attention_mask": np.ones((1, 3), bool),
        "position_ids": np.array([[0, 1, 2]]),
        "token_type_ids": np.array([[0, 0, 0]]),
        "cache_position": np.array([0, 1, 2]),
        "past_key_values.0.key": np.zeros((1, 3, 0, 8), np.float16),
        "past_0": np.zeros((2, 1, 3, 0, 8), np.float32),
        "use_cache_branch": np.array([False]),
        "decoder_input_ids": np.array([[PAD, CLS, 4]]),
    }
    assert_same_feeds(load("a", inputs), [expected])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"content": " \n\n"}, "text.txt: no samples"),
        ({"content": "a é".encode("cp1252")}, "text.txt: can't be read as UTF-8"),
        ({"content": "a b".encode("utf-16-le")}, "text.txt: can't be read as UTF-8"),
        ({"content": '"a"\n\n{"body": "a"}', "name": "a.jsonl"}, "a.jsonl, line 3: .* 'body'"),
        ({"content": '{"text": null}', "name": "a.jsonl"}, 'a.jsonl, line 1: "text" must be a string, but is null'),
        ({"content": '{"text": ', "name": "a.jsonl"}, "a.jsonl, line 1: .* one whole JSON value"),
        ({"content": r'"\ud800"', "name": "a.jsonl"}, "a.jsonl, line 1"),
        ({"window": 100}, "shorter than one window"),
        ({"window": 2}, "no room"),
        ({"window": 8, "inputs": text_inputs(1, 6)}, "fixed length of 6"),
        ({"tokenizer": "./absent/tokenizer.json"}, "absent/tokenizer.json: can't be read"),
        ({"inputs": [declared("pixels", ["b", 3], TensorProto.FLOAT)]}, "can't fill the model's input 'pixels'"),
        ({"inputs": [*text_inputs(), declared("past_0", ["b", 3, 64, 8])]}, "can't fill the model's input 'past_0'"),
    ],
)
def test_bad_text(load, arguments, cause):
    with pytest.raises(MixQError, match=cause):
        load(**arguments)
