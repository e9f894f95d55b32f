"""The records of a text file, of a table or of a folder of texts."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mixq_onnx.data.columns import table_records
from mixq_onnx.data.dataset import Columns
from mixq_onnx.data.feeds import Record
from mixq_onnx.data.files import read_text, tidy
from mixq_onnx.data.tables import READERS, apparent_suffix
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import refuse_lfs_pointer


def read_records(path: Path, columns: Columns) -> list[Record]:
    """Return a record for each row of a table, or for each line of any other file."""
    if reader := READERS.get(path.suffix.lower()):
        return table_records(reader(path), columns)
    text = read_text(path)
    suffix = apparent_suffix(text)
    if columns.text or (suffix and columns != Columns()):
        return table_records(READERS[suffix or ".csv"](path), columns)
    if suffix:
        raise MixQError(
            f"{path} looks like a table, so it is not read as prose. Name it {path.stem}{suffix}, or give "
            "--text-column NAME. Its first line must name its columns."
        )
    columns.refuse(path)
    lines = enumerate(map(tidy, text.split("\n")), 1)
    return [Record(f"{path}, line {number}", (line,)) for number, line in lines if line]


def read_documents(files: Sequence[Record]) -> list[Record]:
    """Give each record the whole text of its file, and leave out the empty ones."""
    for record in files:
        refuse_lfs_pointer(Path(record.origin))
    texts = (tidy(read_text(Path(record.origin))) for record in files)
    return [replace(record, texts=(text,)) for record, text in zip(files, texts, strict=True) if text]
