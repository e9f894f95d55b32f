"""Finding a tokenizer, and cutting text into sequences of tokens."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tokenizers

from mixq_onnx.data.feeds import Record, spaced
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import refuse_lfs_pointer
from mixq_onnx.support.hub import download, is_repository_name

DEFAULT_TOKENS = 4096
"""How much of a text is used when the number of samples isn't given."""
DEFAULT_MOST_LINES = 256
# The tokenizer needs about 100 bytes per character, so long text reaches it in blocks, cut before white space.
_BLOCK = re.compile(r".{1,32768}(?=\s|\Z)|.{1,32768}", re.DOTALL)
_MOST_BLOCKS = 128


@dataclass(frozen=True)
class Encoded:
    """One sequence of tokens, with the special ones."""

    record: Record
    ids: np.ndarray
    types: np.ndarray | int = 0
    """Which text of a pair each token belongs to."""
    is_cut: bool = False


class Tokenizer:
    def __init__(self, source: str | os.PathLike[str]) -> None:
        path = Path(source)
        if path.is_dir():
            path /= "tokenizer.json"
        elif not path.exists() and path.suffix != ".json" and is_repository_name(str(source)):
            path = download(str(source), "tokenizer.json")
        if path.is_file():
            refuse_lfs_pointer(path)
        try:
            self._tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # The library raises nothing narrower.
            raise MixQError(f"{path}: can't be read as a tokenizer.json: {error}") from error
        padding = self._tokenizer.padding or {}
        candidates = [padding.get("pad_id"), *map(self._tokenizer.token_to_id, ("<pad>", "[PAD]")), 0]
        self.pad_id: int = next(token for token in candidates if token is not None)
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        # The special tokens around a sequence, such as [CLS] and [SEP], are those that belong to no input text.
        probe = self._tokenizer.encode("a")
        content = [index for index, owner in enumerate(probe.sequence_ids) if owner is not None] or [0, -1]
        self._prefix, self._suffix = probe.ids[: content[0]], probe.ids[content[-1] + 1 :]

    def lines(self, records: Sequence[Record], longest: int, count: int | None) -> list[Encoded]:
        """One sequence for each chosen record, or several where it is longer than `longest` tokens."""
        room = self._room(longest)
        pieces = [
            (record, ids[start : start + room])
            for record in spaced(records, count or DEFAULT_MOST_LINES)
            for ids in [self._encode(record.texts[0], (count or 0) * longest)]
            for start in range(0, len(ids), room)
        ]
        if pieces and count is None:
            count = math.ceil(DEFAULT_TOKENS * len(pieces) / sum(len(ids) for _, ids in pieces))
        return [Encoded(record, self._frame(ids)) for record, ids in spaced(pieces, count)]

    def whole(self, records: Sequence[Record], longest: int) -> list[Encoded]:
        """Return one sequence for each text or pair, cut off at `longest` tokens as it would be in production."""
        self._room(longest)
        self._tokenizer.enable_truncation(longest)
        # No token has this many characters, and the tokenizer would keep all that it cuts off.
        texts = ([text[: 32 * longest] for text in record.texts] for record in records)
        encodings = (self._tokenizer.encode(first, rest[0] if rest else None) for first, *rest in texts)
        sequences = [
            Encoded(record, np.array(each.ids, np.int64), np.array(each.type_ids, np.int8), bool(each.overflowing))
            for record, each in zip(records, encodings, strict=True)
        ]
        self._tokenizer.no_truncation()
        return sequences

    def stretched(self, records: Sequence[Record], length: int) -> Encoded:
        """Return exactly `length` tokens from the start of the records' text, which is repeated if it is too short."""
        room, parts, count = self._room(length), [], 0
        for text in (text for record in records for text in record.texts):
            parts.append(self._encode(text[: 32 * length] + "\n", length))
            if (count := count + len(parts[-1])) >= room:
                break
        return Encoded(records[0], self._frame(np.resize(np.concatenate(parts), room)))

    def unframed(self, text: str) -> str:
        """Return a text without the special tokens that every sequence is given, so that it won't have them twice."""
        return text.removeprefix(self._tokenizer.decode(self._prefix, skip_special_tokens=False))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids)))

    def windows(self, records: Sequence[Record], length: int, count: int | None) -> list[Encoded]:
        """Evenly spaced windows of the joined text that don't overlap, so a short text gives fewer."""
        room, count = self._room(length), count or math.ceil(DEFAULT_TOKENS / length)
        ids = self._encode("\n".join(record.texts[0] for record in records), count * length)
        starts = np.linspace(0, len(ids) - room, min(count, len(ids) // room)).astype(int)
        windows = (ids[start : start + room] for start in starts)
        return [
            Encoded(Record(f"window {number}", (self.decode(window.tolist()),)), self._frame(window))
            for number, window in enumerate(windows, 1)
        ]

    def _encode(self, text: str, needed: int) -> np.ndarray:
        """The text's tokens. Of a text of many megabytes, evenly spaced blocks that hold well over `needed`."""
        blocks = spaced(_BLOCK.findall(text), max(_MOST_BLOCKS, needed // 1024))
        parts = [np.array(self._tokenizer.encode(block, add_special_tokens=False).ids, np.int64) for block in blocks]
        return np.concatenate(parts) if parts else np.empty(0, np.int64)

    def _room(self, length: int) -> int:
        special = len(self._prefix) + len(self._suffix)
        if length <= special:
            raise MixQError(f"a length of {length} leaves no room beside the tokenizer's {special} special tokens")
        return length - special

    def _frame(self, ids: np.ndarray) -> np.ndarray:
        return np.array([*self._prefix, *ids, *self._suffix], np.int64)
