"""Cutting text into sequences of tokens."""

import math
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mixq_onnx.data.feeds import Record, T, spaced
from mixq_onnx.data.parked import Records
from mixq_onnx.data.vocabularies import load_tokenizer
from mixq_onnx.support.errors import MixQError

DEFAULT_TOKENS = 4096
"""How much of a text is used when the number of samples isn't given."""
DEFAULT_MOST_LINES = 256
# The tokenizer needs about 100 bytes per character, so long text reaches it in blocks, cut before white space.
_BLOCK_SIZE = 32768
_BLOCK = re.compile(rf".{{1,{_BLOCK_SIZE}}}(?=\s|\Z)|.{{1,{_BLOCK_SIZE}}}", re.DOTALL)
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
        self._tokenizer = load_tokenizer(source)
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
        blocks = Records(Record("", (block,)) for block in _joined_blocks(record.texts[0] for record in records))
        ids = self._encode_blocks(block.texts[0] for block in _enough(blocks, count * length))
        starts = np.linspace(0, len(ids) - room, min(count, len(ids) // room)).astype(int)
        windows = (ids[start : start + room] for start in starts)
        return [
            Encoded(Record(f"window {number}", (self.decode(window.tolist()),)), self._frame(window))
            for number, window in enumerate(windows, 1)
        ]

    def _encode(self, text: str, needed: int) -> np.ndarray:
        return self._encode_blocks(_enough(_BLOCK.findall(text), needed))

    def _encode_blocks(self, blocks: Iterable[str]) -> np.ndarray:
        parts = [np.array(self._tokenizer.encode(block, add_special_tokens=False).ids, np.int64) for block in blocks]
        return np.concatenate(parts) if parts else np.empty(0, np.int64)

    def _room(self, length: int) -> int:
        special = len(self._prefix) + len(self._suffix)
        if length <= special:
            raise MixQError(f"a length of {length} leaves no room beside the tokenizer's {special} special tokens")
        return length - special

    def _frame(self, ids: np.ndarray) -> np.ndarray:
        return np.array([*self._prefix, *ids, *self._suffix], np.int64)


def _enough(blocks: Sequence[T], needed: int) -> list[T]:
    """Return all blocks or, of a text of many megabytes, evenly spaced ones that hold well over `needed` tokens."""
    return spaced(blocks, max(_MOST_BLOCKS, needed // 1024))


def _joined_blocks(texts: Iterable[str]) -> Iterator[str]:
    """Yield the blocks that the texts would have if they were joined by newlines."""
    waiting, size = [], 0
    for text in texts:
        waiting.append(text)
        if (size := size + len(text) + 1) > 4 * _BLOCK_SIZE:
            *blocks, last = _BLOCK.findall("\n".join(waiting))  # Only the last depends on what follows.
            yield from blocks
            waiting, size = [last], len(last)
    yield from _BLOCK.findall("\n".join(waiting))
