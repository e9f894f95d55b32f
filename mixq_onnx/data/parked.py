"""Keeping a file's records on disk.

Evenly spaced samples can be chosen only once all records are counted, and a compressed file or a pipe can't be
indexed. So the file is read once, and its records wait in a scratch file.
"""

import json
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, overload

import numpy as np

from mixq_onnx.data.feeds import Record
from mixq_onnx.support.scratch import Scratch

_CHUNK = 1 << 15  # Characters of text that are stored, and read back, together.


class Records(Sequence[Record]):
    """These are records of which memory holds only a chunk at a time."""

    def __init__(self, records: Iterable[Record]) -> None:
        self.has_answers = False
        """Whether any has a label or a group."""
        self.has_chats = False
        scratch, chunks = Scratch(), list[Callable[[], np.ndarray]]()
        self._starts = [0]  # The index of each chunk's first record, and then the number of all.
        for chunk in _chunks(records):
            self.has_answers |= any(record.label or record.group for record in chunk)
            self.has_chats |= any(record.turns for record in chunk)
            # Parquet may have other values than JSON's, such as a date, beside a message's role and content.
            rows = json.dumps([(x.origin, x.texts, x.label, x.group, x.turns) for x in chunk], default=str)
            chunks.append(scratch.keep(np.frombuffer(rows.encode(), np.uint8)))
            self._starts.append(self._starts[-1] + len(chunk))
        self._rows = lru_cache(1)(lambda index: json.loads(chunks[index]().tobytes()))

    def __len__(self) -> int:
        return self._starts[-1]

    @overload
    def __getitem__(self, index: int) -> Record: ...
    @overload
    def __getitem__(self, index: slice) -> list[Record]: ...
    def __getitem__(self, index: int | slice) -> Record | list[Record]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        index = range(len(self))[index]
        chunk = bisect_right(self._starts, index) - 1
        return _record(*self._rows(chunk)[index - self._starts[chunk]])

    def __iter__(self) -> Iterator[Record]:
        return (_record(*row) for chunk in range(len(self._starts) - 1) for row in self._rows(chunk))


def _record(origin: str, texts: list[str], label: str | None, group: str | None, turns: list[Any]) -> Record:
    return Record(origin, tuple(texts), label, group, tuple(turns))


def _chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    chunk, size = [], 0
    for record in records:
        chunk.append(record)
        if (size := size + sum(map(len, record.texts))) >= _CHUNK:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
