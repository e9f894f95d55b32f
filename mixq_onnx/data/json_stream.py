"""Reading the records of a JSON file one at a time, since `json.load` would hold them all."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mixq_onnx.data.files import reading, stream_text

_PIECE = 1 << 16
_CONTENT = re.compile(r"[^ \t\n]")
_DECODER = json.JSONDecoder()


def json_values(path: Path) -> Iterator[Any]:
    """Yield the items of a file's list. A file that is no list has values one after another, as JSON Lines has."""
    text = _Text(path)
    with reading(path, "JSON"):
        if not text.take("["):
            while text.peek():
                yield text.decode()
            return
        while not text.take("]"):
            yield text.decode()
            if not text.take(",") and text.peek() != "]":
                raise text.error("Expecting ',' or ']'")
        if text.peek():
            raise text.error("There is more after the list")


class _Text:
    """This is the part of a file that has been read and not yet used."""

    def __init__(self, path: Path) -> None:
        self._pieces, self._text, self._at, self._lines = stream_text(path, _PIECE), "", 0, 0

    def peek(self) -> str:
        """Return the next character after any white space, or nothing at the end."""
        while not (found := _CONTENT.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._read_more():
                return ""
        self._at = found.start()
        return found[0]

    def take(self, character: str) -> bool:
        """Pass over this character if it comes next."""
        if is_next := self.peek() == character:
            self._at += 1
        return is_next

    def decode(self) -> Any:
        self.peek()
        while True:
            try:
                value, self._at = _DECODER.raw_decode(self._text, self._at)
                return value
            except json.JSONDecodeError as error:
                # A value that was only cut off fails in its last string, or within an escape or a word of the end.
                may_go_on = error.msg.startswith("Unterminated") or error.pos + 16 > len(self._text)
                if not (may_go_on and self._read_more()):
                    self._at = error.pos
                    raise self.error(error.msg.removesuffix(" at")) from error

    def error(self, message: str) -> ValueError:
        line = self._lines + self._text.count("\n", 0, self._at) + 1
        return ValueError(f"{message} in line {line}, at {self._text[self._at : self._at + 30]!r}")

    def _read_more(self) -> bool:
        """Double the unused text, so that a huge value is parsed only a few times."""
        count = 1 + (len(self._text) - self._at) // _PIECE
        if more := "".join(next(self._pieces, "") for _ in range(count)):
            self._lines += self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
