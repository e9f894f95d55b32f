"""Finding a tokenizer, and cutting text into sequences of tokens."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tokenizers

from mixq_onnx.data.feeds import spaced
from mixq_onnx.errors import MixQError
from mixq_onnx.hub import download

DEFAULT_TOKENS = 4096
"""How much of a text is used when the number of samples isn't given."""
_DEFAULT_MOST_LINES = 256
# The tokenizer needs about 100 bytes per character, so long text reaches it in blocks, cut before white space.
_BLOCK = re.compile(r".{1,32768}(?=\s|\Z)|.{1,32768}", re.DOTALL)
_MOST_BLOCKS = 128


class Tokenizer:
    def __init__(self, source: str | os.PathLike[str]) -> None:
        path = Path(source)
        if path.is_dir():
            path /= "tokenizer.json"
        elif not path.exists() and path.suffix != ".json" and re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(source)):
            path = download(str(source), "tokenizer.json")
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

    def lines(self, documents: Sequence[str], longest: int, count: int | None) -> list[np.ndarray]:
        """One sequence for each chosen document, or several where it is longer than `longest` tokens."""
        room = self._room(longest)
        pieces = [
            ids[start : start + room]
            for document in spaced(documents, count or _DEFAULT_MOST_LINES)
            for ids in [self._encode(document, (count or 0) * longest)]
            for start in range(0, len(ids), room)
        ]
        if pieces and count is None:
            count = math.ceil(DEFAULT_TOKENS * len(pieces) / sum(map(len, pieces)))
        return [self._frame(piece) for piece in spaced(pieces, count)]

    def windows(self, documents: Sequence[str], length: int, count: int | None) -> list[np.ndarray]:
        """Evenly spaced windows of the joined text that don't overlap, so a short text gives fewer."""
        room, count = self._room(length), count or math.ceil(DEFAULT_TOKENS / length)
        ids = self._encode("\n".join(documents), count * length)
        starts = np.linspace(0, len(ids) - room, min(count, len(ids) // room)).astype(int)
        return [self._frame(ids[start : start + room]) for start in starts]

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
