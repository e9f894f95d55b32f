"""Reading CSV, TSV, Parquet and JSON as rows of named cells, one row at a time."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from mixq_onnx.data.files import reading, stream_text
from mixq_onnx.data.json_stream import json_values
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.extras import needing_extra

_FIRST_ROWS = 100
_PARQUET_ROWS = 256  # that are read at a time

Row = tuple[str, dict[str, Any]]
"""A row's place in its file, as messages name it, and its cells by column."""


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[str]
    first_rows: Callable[[], Iterable[Row]]
    """Gives enough rows to tell what the columns hold."""
    rows: Callable[[Sequence[str]], Iterator[Row]]
    """Yields all rows, with at least these columns. It can be called once."""


def _streamed(path: Path, rows: Iterator[Row], columns: list[str] | None = None) -> Table:
    """Return a table of these rows. Its columns are those of the first rows, unless they are known."""
    if not (first := [*islice(rows, _FIRST_ROWS)]):
        raise MixQError(f"{path}: no samples. The file has no text.")
    columns = columns or [*{name: None for _, cells in first for name in cells}]
    return Table(path, columns, lambda: first, lambda _: chain(first, rows))


def separator_of(header: str) -> str:
    return max(",;\t|", key=header.count)


def _peek(lines: Iterator[str]) -> tuple[str, Iterator[str]]:
    """Return the first line that isn't blank, and all the lines again."""
    top = []
    for line in lines:
        top.append(line)
        if line.strip():
            return line, chain(top, lines)
    return "", iter(top)


def read_separated(path: Path, lines: Iterator[str] | None = None) -> Table:
    """Read a table whose first line names its columns, and so shows what separates them."""
    header, lines = _peek(lines or stream_text(path))
    separator = separator_of(header)
    found = _cells(path, lines, separator)
    if header.rstrip("\n") == f"sep={separator}":  # Excel takes this line for the separator's name.
        next(found)
    names = [name.strip() for name in next(found, ("", []))[1]]
    rule = f"a cell with a '{separator}' needs quotes"
    if separator == "\t":
        rule = "only CSV can have a tab or a line break in a cell"

    def rows() -> Iterator[Row]:
        for origin, cells in found:
            if len(cells) != len(names) and (len(cells) < len(names) or any(map(str.strip, cells[len(names) :]))):
                raise MixQError(
                    f"{origin}: the row has {len(cells)} cells, but the first line names {len(names)}. That line "
                    f"must name the columns, with no title above it, and {rule}."
                )
            yield origin, dict(zip(names, cells, strict=False))

    return _streamed(path, rows(), names)


def _cells(path: Path, lines: Iterable[str], separator: str) -> Iterator[tuple[str, list[str]]]:
    """Yield the place and the cells of each row that isn't empty."""
    csv.field_size_limit(2**31 - 1)
    # Most TSV files never quote, and their sentences have stray quotes.
    quote, place, start = None if separator == "\t" else '"', f"{path}, line", 1
    reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield f"{place} {start}", cells if quote else [*map(_unquoted, cells)]
            start = reader.line_num + 1
    except csv.Error as error:
        raise MixQError(f"{place} {start}: a quoted cell is not closed properly: {error}") from error


def _unquoted(cell: str) -> str:
    """Return a TSV cell without the quoting that pandas and spreadsheets give it if it has quotes of its own."""
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] == '"' and '"' not in cell[1:-1].replace('""', "")
    return cell[1:-1].replace('""', '"') if is_quoted else cell


def read_json_lines(path: Path, lines: Iterator[str] | None = None) -> Table:
    if lines is None and next(stream_text(path, 1), "") == "[":  # One list, under the wrong name.
        return read_json(path)

    def rows() -> Iterator[Row]:
        place = f"{path}, line"
        for number, line in enumerate(lines or stream_text(path), 1):
            if line.strip():
                with reading(origin := f"{place} {number}", "one whole JSON value, as each line must be"):
                    record = json.loads(line)
                yield _json_row(origin, record)

    return _streamed(path, rows())


def read_json(path: Path) -> Table:
    place = f"{path}, record"
    return _streamed(path, (_json_row(f"{place} {n}", record) for n, record in enumerate(json_values(path), 1)))


def _json_row(origin: str, record: Any) -> Row:
    """Take an object's fields for cells. A string is the cell of a column `text`."""
    if not isinstance(record, str | dict):
        raise MixQError(f"{origin}: expected an object or a string, not a {type(record).__name__}")
    return origin, record if isinstance(record, dict) else {"text": record}


def read_parquet(path: Path) -> Table:
    with needing_extra("data", f"{path}: reading Parquet"):
        from pyarrow import parquet
    with reading(path, "Parquet"):
        file = parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)  # Or it reads whole row groups.

    def rows(columns: Sequence[str]) -> Iterator[Row]:
        place = f"{path}, row"
        with reading(path, "Parquet"):
            batches = file.iter_batches(_PARQUET_ROWS, columns=list(set(columns)), use_threads=False)
            for number, cells in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"{place} {number}", {name: "" if cell is None else cell for name, cell in cells.items()}

    names = file.schema_arrow.names
    return Table(path, names, lambda: islice(rows(names), _FIRST_ROWS), rows)


READERS: dict[str, Callable[[Path], Table]] = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), read_separated),
    **dict.fromkeys((".jsonl", ".ndjson"), read_json_lines),
    ".json": read_json,
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
}
