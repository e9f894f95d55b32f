"""The records of a text file, of a table or of a folder of texts."""

import csv
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

from mixq_onnx.data.columns import table_records
from mixq_onnx.data.dataset import Columns
from mixq_onnx.data.feeds import Record
from mixq_onnx.data.files import format_suffix, read_text, stream_text, tidy
from mixq_onnx.data.tables import READERS, read_json_lines, read_separated, separator_of
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import refuse_lfs_pointer

_LINES_TO_JUDGE = 20
_JSON_OBJECT = re.compile(r'\s*(\[)?\s*\{\s*"[^"]*"\s*:')
_COLUMN_NAME = re.compile(r"([^\W\d][\w:.-]*( \w+)?)?")


def read_records(path: Path, columns: Columns) -> Iterator[Record]:
    """Return a record for each row of a table, or for each line of any other file."""
    if reader := READERS.get(format_suffix(path)):
        return table_records(reader(path), columns)
    rest = stream_text(path)
    first = [*islice(rest, _LINES_TO_JUDGE)]
    suffix, lines = _table_suffix([line[:10_000] for line in first if line.strip()]), chain(first, rest)
    if suffix and (columns == Columns() or suffix == ".json"):
        otherwise = "" if suffix == ".json" else ", or give --text-column NAME"
        header = "" if "json" in suffix else " Its first line must name its columns."
        name = path.name.partition(".")[0] + suffix
        raise MixQError(f"{path} looks like a table, so it is not read as prose. Name it {name}{otherwise}.{header}")
    if suffix or columns.text:
        return table_records((read_json_lines if suffix == ".jsonl" else read_separated)(path, lines), columns)
    columns.refuse(path)
    place = f"{path}, line"
    return (Record(f"{place} {number}", (line,)) for number, line in enumerate(map(str.rstrip, lines), 1) if line)


def _table_suffix(lines: list[str]) -> str | None:
    """Return the suffix that a file with these first lines should have, or None for prose.

    Without this, a table under another name would be tokenized with its ids and separators, and nobody would notice.
    """
    if start := _JSON_OBJECT.match("".join(lines)):
        return ".json" if start[1] or not _JSON_OBJECT.match(lines[0]) else ".jsonl"
    if len(lines) < 2:
        return None
    if len(tabs := {line.strip().count("\t") for line in lines}) == 1 and tabs != {0}:
        return ".tsv"
    header, *rows = csv.reader(lines, delimiter=separator_of(lines[0]))
    # Prose has a space after its commas, and not the same number of them in nearly every line.
    is_named = sum(map(bool, header)) > 1 and all(map(_COLUMN_NAME.fullmatch, header))
    return ".csv" if is_named and sum(len(row) == len(header) for row in rows) > len(rows) / 2 else None


def read_documents(files: Sequence[Record]) -> Iterator[Record]:
    """Give each record the whole text of its file, and leave out the empty ones."""
    for record in files:
        refuse_lfs_pointer(Path(record.origin))
        if text := tidy(read_text(Path(record.origin))):
            yield replace(record, texts=(text,))
