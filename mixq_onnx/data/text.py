"""Feeds from text: token ids, and the masks, positions and empty cache that go with them."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from mixq_onnx.data.documents import read_documents
from mixq_onnx.data.feeds import Feed, Sample
from mixq_onnx.data.inputs import Input, listed
from mixq_onnx.data.tokens import Tokenizer
from mixq_onnx.errors import MixQError
from mixq_onnx.roles import Role, role_of

LONGEST_LINE = 256
"""In tokens. Every common model has at least this many positions."""


@dataclass(frozen=True)
class _Batch:
    ids: np.ndarray  # [batch, length]
    mask: np.ndarray  # [batch, length]
    pad_id: int


def _fit_length(tokens: np.ndarray, spec: Input, padding: int) -> np.ndarray:
    length = spec.fixed(1) or tokens.shape[1]
    return np.pad(tokens[:, :length], [(0, 0), (0, max(0, length - tokens.shape[1]))], constant_values=padding)


def _shifted(tokens: np.ndarray, first: int) -> np.ndarray:
    """A decoder is teacher-forced with the text itself, after a start token."""
    return np.pad(tokens[:, :-1], [(0, 0), (1, 0)], constant_values=first)


def _empty_cache(batch: _Batch, spec: Input) -> np.ndarray:
    """The last dynamic axis is the cache's length, and one before it the batch."""
    shape = [size if isinstance(size, int) else len(batch.ids) for size in spec.shape or ()]
    shape[_dynamic_axes(spec)[-1]] = 0
    return np.zeros(shape, spec.dtype)


def _dynamic_axes(spec: Input) -> list[int]:
    return [axis for axis, size in enumerate(spec.shape or ()) if isinstance(size, str)]


_FILLERS: dict[Role | None, Callable[[_Batch, Input], np.ndarray]] = {
    Role.IDS: lambda batch, spec: batch.ids,
    Role.MASK: lambda batch, spec: batch.mask,
    Role.TOKEN_TYPES: lambda batch, spec: np.zeros_like(batch.ids),
    Role.POSITIONS: lambda batch, spec: np.broadcast_to(np.arange(batch.ids.shape[1]), batch.ids.shape),
    Role.CACHE_POSITIONS: lambda batch, spec: np.arange(batch.ids.shape[1]),
    Role.DECODER_IDS: lambda batch, spec: _fit_length(_shifted(batch.ids, batch.pad_id), spec, batch.pad_id),
    Role.DECODER_MASK: lambda batch, spec: _fit_length(_shifted(batch.mask, 1), spec, 0),
    Role.SWITCH: lambda batch, spec: np.zeros([1] * len(spec.shape or ()), spec.dtype),
    Role.CACHE: _empty_cache,
}


def text_samples(
    path: Path, inputs: Sequence[Input], source: str | os.PathLike[str], count: int | None, window: int | None
) -> list[Sample]:
    inputs = [spec for spec in inputs if not spec.optional or _follows_the_text(spec, inputs)]
    roles = _roles(inputs, path)
    ids = next(spec for spec in inputs if roles[spec] is Role.IDS)
    batch, length = ids.fixed(0) or 1, ids.fixed(1)
    if length and window and window > length:
        raise MixQError(f"a window of {window} tokens is longer than the model's fixed length of {length}")
    if length and Role.MASK not in roles.values():
        window = length  # Without a mask, padding would count as text.
    documents = read_documents(path)
    if not documents:
        raise MixQError(f"{path}: no samples. The file has no text.")
    tokenizer, rows = Tokenizer(source), count and count * batch
    if not window:
        sequences = tokenizer.lines(documents, length or LONGEST_LINE, rows)
    elif not (sequences := tokenizer.windows(documents, window, rows)):
        raise MixQError(f"{path}: no samples. The text is shorter than one window of {window} tokens.")

    def read(first: int) -> Feed:
        chosen = [sequences[(first + row) % len(sequences)] for row in range(batch)]
        lengths = np.array([len(sequence) for sequence in chosen])
        mask = np.arange(length or lengths.max()) < lengths[:, None]
        tokens = np.full(mask.shape, tokenizer.pad_id, np.int64)
        tokens[mask] = np.concatenate(chosen)
        return {spec.name: _FILLERS[roles[spec]](_Batch(tokens, mask, tokenizer.pad_id), spec) for spec in inputs}

    firsts = range(0, len(sequences), batch)
    return [Sample(f"{path}, sample {index}", partial(read, first)) for index, first in enumerate(firsts)]


def _follows_the_text(optional: Input, inputs: Sequence[Input]) -> bool:
    """Return whether to fill an input that has a default, as a mask's default can't fit texts of every length."""
    like_the_ids = any(role_of(spec.name) is Role.IDS and spec.shape == optional.shape for spec in inputs)
    return role_of(optional.name) not in (None, Role.CACHE) and (like_the_ids or bool(_dynamic_axes(optional)))


def _roles(inputs: Sequence[Input], path: Path) -> dict[Input, Role | None]:
    roles = {spec: role_of(spec.name) for spec in inputs}
    unknown = [spec for spec in inputs if roles[spec] is None]
    if Role.IDS not in roles.values() and len(unknown) == 1 and unknown[0].dtype.kind in "iu":
        roles[unknown.pop()] = Role.IDS
    # A cache with no dynamic axis but the batch can't be empty.
    unknown += [spec for spec in inputs if roles[spec] is Role.CACHE and not _has_length_axis(spec)]
    if unknown or Role.IDS not in roles.values():
        raise MixQError(
            f"{path}: text can't fill the model's input {listed([spec.name for spec in unknown or inputs])}. "
            "Give the samples as .npz files or from a load_data script."
        )
    return roles


def _has_length_axis(spec: Input) -> bool:
    return any(axis > 0 and not re.match("batch", str((spec.shape or ())[axis])) for axis in _dynamic_axes(spec))
