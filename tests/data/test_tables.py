"""Tables as data: their formats, their columns, and pairs of texts."""

import json

import pyarrow
import pytest
from pyarrow import parquet
from support.feeds import SEP, declared, ids_of, save_tokenizer, text_inputs

from mixq_onnx import MixQError
from mixq_onnx.data import load_feeds
from mixq_onnx.data.dataset import Columns, Dataset

CLEAN = 'id,text,label\n1,"a, b",1\n2,"say ""c""",0\n3,d é,1\n'
TEXTS = [("a, b",), ('say "c"',), ("d é",)]


@pytest.fixture
def load(tmp_path):
    def load(name, content=None, text=(), label=None, group=None, **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode())
        data, inputs = Dataset(str(tmp_path / name), Columns.of(text, label, group)), text_inputs()
        inputs.append(declared("token_type_ids", ["batch", "length"]))
        return load_feeds(data, inputs, tokenizer=save_tokenizer(tmp_path), **options)

    return load


def texts(feeds):
    return [record.texts for sample in feeds.samples for record in sample.records]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("excel.CSV", '\ufeffid;Text ;label\r\n1;a, b;1\r\n;;\r\n\r\n2;"say ""c""";0\r\n3;d é ;1;\r\n'),
        ("stated.csv", 'sep=;\nid;text\n1;a, b\n2;"say ""c"""\n3;d é\n'),
        ("list.jsonl", json.dumps([{"n": 1, "text": text} for (text,) in TEXTS], indent=1)),
        ("scored.json", json.dumps([{"prompt": text, "output": 0.5} for (text,) in TEXTS])),
        ("spaced.csv", CLEAN.replace(",", ", ").replace(",  ", ", ")),
        ("glue.tsv", 'index\tsentence\n0\ta, b\n1\tsay "c"\n2\td é\n'),
        ("pandas.tsv", '\treview\n0\ta, b\n1\t"say ""c"""\n2\td é\n'),
        ("fields.jsonl", "\n".join(json.dumps({"n": 1, "body": text}) for (text,) in TEXTS)),
    ],
)
def test_the_obvious_column_is_read_and_named(load, name, content, caplog):
    assert texts(load(name, content)) == TEXTS
    assert "reading the column" in caplog.text


def test_parquet_leaves_out_empty_cells_and_says_so(load, tmp_path, caplog):
    table = pyarrow.table({"text": [*(text for (text,) in TEXTS), None], "label": [1, 0, 1, 0]})
    parquet.write_table(table, tmp_path / "a.parquet")
    feeds = load("a.parquet", label="label")
    assert (texts(feeds), [sample.records[0].label for sample in feeds.samples]) == (TEXTS, ["1", "0", "1"])
    assert "left out: 1 of 4" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [("a.jsonl", '{"text": "a b", "text_pair": "c"}', ()), ("a.txt", "right,left\nc,a b\n", ("left", "right"))],
)
def test_a_pair_gets_its_separator_and_its_types(load, name, content, named):
    (feed,) = load(name, content, named)
    assert feed["input_ids"].tolist() == [[*ids_of("a b"), ids_of("c")[1], SEP]]
    assert feed["token_type_ids"].tolist() == [[0, 0, 0, 0, 1, 1]]


def test_instructions_are_chats_unless_columns_are_named(load, caplog):
    rows = [{"instruction": "a", "input": given, "output": "c"} for given in ("b", "", None)]
    feeds = load("alpaca.json", json.dumps([*rows, {"instruction": "d", "output": ""}]))
    assert texts(feeds) == [("user: a\nb\nassistant: c",), *[("user: a\nassistant: c",)] * 2, ("user: d",)]
    assert feeds.samples[0].records[0].turns[0] == {"role": "user", "content": "a\n\nb"}
    assert "chats from the columns 'instruction', 'input', 'output'" in caplog.text
    assert texts(load("alpaca.json", text=["instruction", "output"]))[0] == ("a", "c")


def test_labelled_rows_are_all_taken_and_never_split(load, caplog):
    feeds = load("a.csv", "text,label\n" + "a,1\n" * 300 + "b " * 600 + ",0\n", label="label")
    assert (len(feeds), feeds[-1]["input_ids"].shape) == (301, (1, 256))
    assert "cut off there: 1 of 301" in caplog.text


def test_fewer_samples_keep_groups_whole(load):
    feeds = load("a.csv", "text,query\n" + "".join(f"a,q{row // 3}\n" for row in range(12)), group="query", samples=6)
    assert [sample.records[0].group for sample in feeds.samples] == ["q0"] * 3 + ["q3"] * 3


def test_a_group_is_the_same_however_its_accents_are_typed(load):
    feeds = load("a.csv", "text,query\na,caf\u00e9\nb,cafe\u0301\n", group="query")
    assert [sample.records[0].group for sample in feeds.samples] == ["café"] * 2


def test_a_folder_of_texts_takes_labels_from_its_folders(load, tmp_path):
    for name, text in (("neg/1.txt", "a\nb"), ("pos/1.txt", "c")):
        (tmp_path / "reviews" / name).parent.mkdir(parents=True)
        (tmp_path / "reviews" / name).write_text(text)
    records = [sample.records[0] for sample in load("reviews").samples]
    assert [(record.texts, record.label) for record in records] == [(("a\nb",), "neg"), (("c",), "pos")]


def test_prose_with_commas_is_no_table(load):
    assert len(load("a.txt", "Yes, a\nNo, b\n\tWell, c\n")) == 3


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("a.txt", CLEAN, {}, "looks like a table.*a.csv"),
        ("a.txt", "a b\t1\nc\t0\n", {}, "looks like a table.*a.tsv"),
        ("a.txt", '{"text": "a"}\n', {}, "looks like a table.*a.jsonl"),
        ("a.csv", "version https://git-lfs.github.com/spec/v1\n", {}, "Git LFS pointer"),
        ("a.csv", "title,body\na,b\n", {}, "--text-column NAME.*'title', 'body'"),
        ("a.tsv", "a b\t1\nc\t0\n", {}, "add a first line"),
        ("a.csv", "Reviews\n" + CLEAN, {}, "line 2: the row has 3 cells.*no title"),
        ("a.csv", "text,label\na, b,1\n", {}, "line 2: the row has 3 cells"),
        ("a.csv", 'text,label\nc,0\n"a,1\nb,0\n', {}, "line 3: a quoted cell is not closed"),
        ("a.csv", "text,text\na,b\n", {}, "several columns 'text'"),
        ("a.csv", "text\n", {}, "no samples"),
        ("a.csv", CLEAN, {"text": "body"}, "no column 'body'. Its columns are 'id', 'text', 'label'"),
        ("a.csv", "text,label\na,\n", {"label": "label"}, 'line 2: "label" is empty'),
        ("a.csv", CLEAN, {"label": "label", "window": 4}, "can't take pairs, labels or groups"),
        ("a.csv", CLEAN, {"text": ["id", "text", "label"]}, "given 3 times"),
        ("a.txt", "a b\n", {"label": "label"}, "--label-column applies only to a table"),
        ("a.parquet", CLEAN, {}, "can't be read as Parquet"),
    ],
)
def test_bad_tables(load, name, content, options, cause):
    with pytest.raises(MixQError, match=cause):
        load(name, content, **options)
