"""The lines of a text file, or the texts of a JSON Lines file."""

import json
from pathlib import Path

from mixq_onnx.data.files import reading
from mixq_onnx.data.inputs import listed
from mixq_onnx.errors import MixQError

_JSON_LINES = (".jsonl", ".ndjson")


def read_documents(path: Path) -> list[str]:
    with reading(path, "UTF-8 text"):
        text = path.read_text(encoding="utf-8-sig")
    if "\0" in text:
        raise MixQError(f"{path}: can't be read as UTF-8 text: it contains NUL characters")
    documents = text.split("\n")
    if path.suffix.lower() in _JSON_LINES:
        numbered = enumerate(documents, 1)
        documents = [_text_of(line, f"{path}, line {number}") for number, line in numbered if line.strip()]
    return [tidy for document in documents if (tidy := _tidy(document))]


def _tidy(document: str) -> str:
    """Blank lines and white space at a line's end are accidents of editing. Indentation may be content."""
    return "\n".join(line.rstrip() for line in document.split("\n") if line.strip())


def _text_of(line: str, origin: str) -> str:
    with reading(origin, "one whole JSON value, as each line must be"):
        record = json.loads(line)
        text = record.get("text") if isinstance(record, dict) else record
        if isinstance(text, str):
            text.encode()  # JSON can spell half a surrogate pair, which no tokenizer takes.
            return text
    if isinstance(record, dict) and "text" in record:
        raise MixQError(f'{origin}: "text" must be a string, but is {json.dumps(text)[:40]}')
    fields = f" Its fields are {listed(list(record))}." if isinstance(record, dict) and record else ""
    raise MixQError(f'{origin}: expected a string, or an object whose "text" is a string.{fields}')
