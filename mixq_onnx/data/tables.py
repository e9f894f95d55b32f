"""Reading CSV, TSV, Parquet and JSON Lines as rows of named cells."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mixq_onnx.data.files import read_text, reading
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.extras import needing_extra

_SEPARATORS = ",;\t|"
_QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_NAME = re.compile(r"([^\W\d][\w:.-]*( \w+)?)?")
_LINES_TO_JUDGE = 20

Row = tuple[str, dict[str, Any]]
"""A row's place in its file, as messages name it, and its cells by column."""


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[str]
    rows: Callable[[Sequence[str]], Iterator[Row]]
    """Yields the rows, with at least these columns."""


def read_separated(path: Path) -> Table:
    """Read a table whose first line names its columns, and so shows what separates them."""
    text = read_text(path)
    tabs = (separator := _separator(text)) == "\t"
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    # Most TSV files never quote, and their sentences have stray quotes.
    quote = None if tabs else '"'
    reader = csv.reader(io.StringIO(text), delimiter=separator, quotechar=quote, skipinitialspace=True, strict=True)
    lines, start = [], 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                lines.append((f"{path}, line {start}", [*map(_unquoted, cells)] if tabs else cells))
            start = reader.line_num + 1
    except csv.Error as error:
        raise MixQError(f"{path}, line {start}: a quoted cell is not closed properly: {error}") from error
    if not lines:
        raise MixQError(f"{path}: no samples. The file has no text.")
    (_, header), *body = lines
    rule = "only CSV can have a tab or a line break in a cell" if tabs else f"a cell with a '{separator}' needs quotes"
    for origin, cells in body:
        if len(cells) < len(header) or any(map(str.strip, cells[len(header) :])):
            raise MixQError(
                f"{origin}: the row has {len(cells)} cells, but the first line names {len(header)}. That line must "
                f"name the columns, with no title above it, and {rule}."
            )
    names = [name.strip() for name in header]
    return Table(path, names, lambda _: ((origin, dict(zip(names, cells, strict=False))) for origin, cells in body))


def _separator(text: str) -> str:
    return max(_SEPARATORS, key=text.lstrip("\n").partition("\n")[0].count)


def _unquoted(cell: str) -> str:
    return match[1].replace('""', '"') if (match := _QUOTED.fullmatch(cell)) else cell


def read_json_lines(path: Path) -> Table:
    """Read an object from each line. A line that is a string is the cell of a column `text`."""
    rows = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        with reading(origin := f"{path}, line {number}", "one whole JSON value, as each line must be"):
            record = json.loads(line)
        if not isinstance(record, str | dict):
            raise MixQError(f"{origin}: expected an object or a string, not a {type(record).__name__}")
        rows.append((origin, record if isinstance(record, dict) else {"text": record}))
    if not rows:
        raise MixQError(f"{path}: no samples. The file has no text.")
    return Table(path, list({name: None for _, cells in rows for name in cells}), lambda _: iter(rows))


def read_parquet(path: Path) -> Table:
    with needing_extra("data", f"{path}: reading Parquet"):
        from pyarrow import parquet
    with reading(path, "Parquet"):
        file = parquet.ParquetFile(path)

    def rows(columns: Sequence[str]) -> Iterator[Row]:
        with reading(path, "Parquet"):
            found = (row for batch in file.iter_batches(columns=list(set(columns))) for row in batch.to_pylist())
            for number, cells in enumerate(found, 1):
                yield f"{path}, row {number}", {name: "" if cell is None else cell for name, cell in cells.items()}

    return Table(path, file.schema_arrow.names, rows)


READERS = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), read_separated),
    **dict.fromkeys((".jsonl", ".ndjson"), read_json_lines),
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
}


def apparent_suffix(text: str) -> str | None:
    """Return the suffix that this text should have if it is a table, or None if it is prose."""
    lines = [line for line in text[: 1 << 20].split("\n") if line.strip()][:_LINES_TO_JUDGE]
    if lines and all(re.match(r'\{\s*"[^"]*"\s*:', line) for line in lines):
        return ".jsonl"
    if len(lines) < 2:
        return None
    if len(tabs := {line.strip().count("\t") for line in lines}) == 1 and tabs != {0}:
        return ".tsv"
    separator = _separator(text)
    header, *rows = csv.reader((line[:10_000] for line in lines), delimiter=separator)
    # Prose has a space after its commas, and not the same number of them in nearly every line.
    named = sum(map(bool, header)) > 1 and all(map(_NAME.fullmatch, header))
    is_table = named and sum(len(row) == len(header) for row in rows) > len(rows) / 2
    return (".tsv" if separator == "\t" else ".csv") if is_table else None
