"""Choosing a table's columns, and turning its rows into records."""

import json
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

from mixq_onnx.data.chats import (
    CHAT_COLUMNS,
    INPUT_COLUMNS,
    INSTRUCTION_COLUMNS,
    Turn,
    instruction_turns,
    plain_text,
    turns_of,
)
from mixq_onnx.data.dataset import Columns
from mixq_onnx.data.feeds import Record
from mixq_onnx.data.files import reading, tidy
from mixq_onnx.data.tables import Table
from mixq_onnx.support.choices import announce
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.wording import listed

_PAIRS = (
    *(("text", "text_pair"), ("text_a", "text_b"), ("text1", "text2"), ("sentence1", "sentence2")),
    *(("question1", "question2"), ("premise", "hypothesis"), ("query", "passage"), ("query", "document")),
    *(("question", "context"), ("question", "passage"), ("question", "sentence")),
)
_SINGLES = (("text",), ("sentence",), ("content",))
_CHATS = tuple((name,) for name in CHAT_COLUMNS)
_IDENTIFYING = re.compile(r"(?i:(.*[\W_])?(u?u?id|guid|idx|index|key|hash|ur[il]|path|file_?name)s?_*)|.*[a-z]I[dD]")
_NOT_IN_A_WORD = re.compile(r"[\d/@_]")  # but in a hash, a date, an address or a URL
_LONGEST_NAME = 40


def table_records(table: Table, named: Columns) -> Iterator[Record]:
    """Yield a record for each row that has text."""
    label, group = (name and _column(table, name) for name in (named.label, named.group))
    texts = [_column(table, name) for name in named.text] or _obvious(table, label, group)
    is_instruction = not named.text and tuple(name.casefold() for name in texts) in INSTRUCTION_COLUMNS
    if is_instruction:
        texts[1:1] = [column for name in INPUT_COLUMNS for column in _called(table, name)]
    if not named.text and len(table.columns) > 1:
        kind = "chats from the columns" if is_instruction else "pairs from the columns" if texts[1:] else "the column"
        announce(f"{table.path}: reading {kind} {listed(texts)}. --text-column chooses otherwise.")
    empty = count = 0
    turns: list[Turn] | None
    for origin, cells in table.rows([*texts, *filter(None, (label, group))]):
        if is_instruction:
            turns = _instruction_turns(cells, texts, origin)
        else:
            turns = turns_of(cells.get(texts[0]), origin) if len(texts) == 1 else None
        if turns is None:
            found = tuple([tidy(_text(cells, name, origin)) for name in texts])
        else:
            found = (tidy(_encodable(plain_text(turns), origin)),)
        count += 1
        if any(found):
            row_label, row_group = label and _key(cells, label, origin), group and _key(cells, group, origin)
            yield Record(origin, found, row_label, row_group, tuple(turns or ()))
        else:
            empty += 1
    if 0 < empty < count and len(table.columns) > 1:
        announce(f"{table.path}: rows with no text are left out: {empty:,} of {count:,}.")


def _instruction_turns(cells: dict[str, Any], names: Sequence[str], origin: str) -> list[Turn]:
    """Return a row's chat. Its inputs may be absent or null."""
    given = [name for name in names if name in (names[0], names[-1]) or cells.get(name) is not None]
    return instruction_turns(*(_text(cells, name, origin).strip() for name in given))


def _column(table: Table, name: str) -> str:
    """Return the column of this name, in whatever case the table spells it."""
    found = [column for column in table.columns if column == name] or _called(table, name)
    if len(found) != 1:
        fault = "several columns" if found else "no column"
        hint = " A title must not stand above their names." if "" in table.columns[1:] else ""
        raise MixQError(f"{table.path} has {fault} '{name}'. Its columns are {listed(table.columns, 30)}.{hint}")
    return found[0]


def _called(table: Table, name: str) -> list[str]:
    return [column for column in table.columns if column.casefold() == name.casefold()]


def _obvious(table: Table, label: str | None, group: str | None) -> list[str]:
    """Return the one column or pair with a usual name, or else the only one of several columns that holds text."""
    for usual in (_PAIRS, _SINGLES, _CHATS, _instructions(table)):
        if found := [names for names in usual if all(_called(table, name) for name in names)]:
            break
    else:
        found = [(name,) for name in _holding_text(table) if name not in (label, group)]
    if len(found) == 1:
        return [_column(table, name) for name in found[0]]
    raise MixQError(
        f"{table.path}: name the column that holds the text with --text-column NAME, or two for pairs. "
        f"The columns are {listed([name[:_LONGEST_NAME] for name in table.columns], 30)}. "
        "If those are no names, add a first line that has them."
    )


def _instructions(table: Table) -> Iterator[tuple[str, str]]:
    """Yield the names of a request and its answer, unless that is a number, such as a score."""
    for request, answer in INSTRUCTION_COLUMNS:
        cells = (row.get(name) for name in _called(table, answer) for _, row in table.first_rows())
        if any(isinstance(cell, str) and not _is_number(cell) for cell in cells):
            yield request, answer


def _holding_text(table: Table) -> Iterator[str]:
    """Yield the columns of words that are no identifiers, unless the first line may be a row of data."""
    if len(table.columns) < 2 or any(len(name) > _LONGEST_NAME or _is_number(name) for name in table.columns):
        return
    rows = [cells for _, cells in table.first_rows()]
    columns = {name: [row.get(name) for row in rows] for name in table.columns}
    # Text may lie in lists or objects that can't be read. A shorter column beside them only describes it.
    nested = max(sum(_length(cell) for cell in cells if not isinstance(cell, str)) for cells in columns.values())
    for name, cells in columns.items():
        words = [cell.strip() for cell in cells if isinstance(cell, str) and cell.strip() and not _is_number(cell)]
        is_identifier = _IDENTIFYING.fullmatch(name) or 2 * sum(map(_is_code, words)) > len(words)
        if words and not is_identifier and sum(map(len, words)) >= nested:
            yield name


def _length(cell: Any) -> int:
    """Return the number of characters in a cell's strings, however deep they lie."""
    waiting, length = [cell], 0
    while waiting:
        if isinstance(part := waiting.pop(), str):
            length += len(part)
        elif isinstance(part, list | dict):
            waiting += part.values() if isinstance(part, dict) else part
    return length


def _is_code(cell: str) -> bool:
    return cell.isascii() and len(cell.split()) == 1 and bool(_NOT_IN_A_WORD.search(cell))


def _is_number(cell: str) -> bool:
    return any(map(str.isdigit, cell)) and not any(map(str.isalpha, cell))


def _cell(cells: dict[str, Any], name: str, origin: str, types: Sequence[type], kind: str) -> Any:
    if name not in cells:
        raise MixQError(f'{origin}: there is no "{name}". Its fields are {listed(list(cells))}.')
    if not isinstance(cells[name], tuple(types)):
        raise MixQError(f'{origin}: "{name}" must be {kind}, but is {json.dumps(cells[name], default=str)[:40]}')
    return cells[name]


def _text(cells: dict[str, Any], name: str, origin: str) -> str:
    return _encodable(_cell(cells, name, origin, [str], "a string"), origin)


def _encodable(text: str, origin: str) -> str:
    if not text.isascii():
        with reading(origin, "text"):
            text.encode()  # JSON can spell half a surrogate pair, which no tokenizer takes.
    return text


def _key(cells: dict[str, Any], name: str, origin: str) -> str:
    """Return a label or a group's name."""
    if key := str(_cell(cells, name, origin, [str, int, float], "a string or a number")).strip():
        return unicodedata.normalize("NFC", key)  # An accent may be typed as one character or as two.
    raise MixQError(f'{origin}: "{name}" is empty')
