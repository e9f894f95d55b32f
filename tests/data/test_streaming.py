"""Text and tables in each format and compression: the same samples, from little memory."""

import bz2
import gzip
import json
import lzma
import tracemalloc

import pyarrow
import pytest
from pyarrow import parquet
from support.feeds import assert_same_feeds, save_tokenizer, text_inputs

from mixq_onnx import MixQError
from mixq_onnx.data import json_stream, load_feeds, tokens

COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}
WRITERS = {
    ".txt": "\r\n".join,
    ".csv": lambda texts: "id,text\n" + "".join(f'1,"{text}"\n' for text in texts),
    ".tsv": lambda texts: "id\ttext\n" + "".join(f'1\t"{text}"\n' for text in texts),
    ".jsonl": lambda texts: "".join(json.dumps({"text": text}) + "\n" for text in texts),
    ".json": lambda texts: json.dumps([{"text": text} for text in texts], indent=2),
}
TEXTS = ["a b", "c é", "d", "e f g"]


@pytest.fixture
def save(tmp_path):
    def save(texts, suffix, compression=""):
        path = tmp_path / f"train{suffix}{compression}"
        if suffix == ".parquet":
            parquet.write_table(pyarrow.table({"text": texts}), path)
        else:
            path.write_bytes(COMPRESSORS[compression](WRITERS[suffix](texts).encode("utf-8-sig")))
        return path

    return save


def load(path, **options):
    return load_feeds(path, text_inputs(), tokenizer=save_tokenizer(path.parent), **options)


def texts_of(feeds):
    return [record.texts[0] for sample in feeds.samples for record in sample.records]


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("suffix", WRITERS)
def test_each_format_in_each_compression(save, suffix, compression):
    assert texts_of(load(save(TEXTS, suffix, compression))) == TEXTS


def test_a_shard_named_json_may_hold_json_lines(save, tmp_path):
    assert texts_of(load(save(TEXTS, ".jsonl", ".gz").rename(tmp_path / "c4.00000.JSON.GZ"))) == TEXTS


@pytest.mark.parametrize("compression", [*filter(None, COMPRESSORS)])
@pytest.mark.parametrize("damage", [lambda content: content[:-12], lambda _: b"not compressed"], ids=["cut", "plain"])
def test_a_damaged_shard_is_refused(save, compression, damage):
    path = save(TEXTS, ".jsonl", compression)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(MixQError, match=path.name):
        load(path)


@pytest.mark.parametrize(("suffix", "compression"), [*((x, "") for x in [*WRITERS, ".parquet"]), (".jsonl", ".gz")])
def test_a_large_file_is_sampled_to_its_end_and_never_held(save, suffix, compression):
    texts = [f"{row} {'x' * 1000}" for row in range(4001)]
    path = save(texts, suffix, compression)
    tracemalloc.start()
    try:
        feeds = load(path, samples=5)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert texts_of(feeds) == texts[::1000]
    assert peak < 2_500_000


def test_windows_are_those_of_the_joined_text(save):
    lines = ["a b c d e f g h"[: 1 + row % 15].strip() * (1 if row % 9000 else 6000) for row in range(30_000)]
    assert [*tokens._joined_blocks(lines)] == tokens._BLOCK.findall("\n".join(lines))
    assert_same_feeds(*(load(save(lines[:99], suffix), window=9, samples=4) for suffix in (".txt", ".json")))


@pytest.mark.parametrize("form", [{}, {"indent": 2, "ensure_ascii": False}])
def test_json_is_the_same_wherever_its_pieces_end(tmp_path, monkeypatch, form):
    records = [{"a": [None, False, -1.5e-30, float("-inf"), {}]}, '"], \\ é \U0001f600 \0' * 3, {}, ""]
    (tmp_path / "a.json").write_text(json.dumps(records, **form), encoding="utf-8")
    for piece in range(1, 200):
        monkeypatch.setattr(json_stream, "_PIECE", piece)
        assert [*json_stream.json_values(tmp_path / "a.json")] == records


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "Expecting ',' or ']' in line 2"),
        ("a.json", '[{"text": "a"},\n\n{"text": b}]', "Expecting value in line 3"),
        ("a.json", '[{"text": "a"},', "Expecting value in line 1"),
        ("a.json", '[{"text": "a"}][{"text": "b"}]', "more after the list"),
        ("a.json", '[{"text": "a', "Unterminated string"),
        ("a.json", '["a", 1]', "record 2: expected an object or a string"),
        ("a.json", '{"text": {"0": "a"}}', "Text is a list of records"),
        ("a.txt", '[\n  {\n    "text": "a"\n  }\n]', "looks like a table.*a.json"),
    ],
)
def test_bad_json(tmp_path, name, content, cause):
    (tmp_path / name).write_text(content)
    with pytest.raises(MixQError, match=cause):
        load(tmp_path / name)
