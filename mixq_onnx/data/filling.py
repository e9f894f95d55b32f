"""The inputs that go with tokens: masks, positions and an empty cache."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mixq_onnx.data.inputs import Input
from mixq_onnx.data.roles import Role, is_paged, role_of

_PAGE_ROWS = 16  # the fewest that ONNX Runtime takes. A model that fixes more just gets pages to spare.


@dataclass(frozen=True)
class Batch:
    ids: np.ndarray  # [batch, new tokens]
    mask: np.ndarray  # [batch, cached + new tokens]
    types: np.ndarray  # like the ids
    pad_id: int = 0

    @property
    def positions(self) -> np.ndarray:
        return np.arange(self.mask.shape[1] - self.ids.shape[1], self.mask.shape[1])

    @property
    def is_real(self) -> np.ndarray:
        """Whether each new token is no padding."""
        return np.asarray(self.mask[:, self.positions] != 0)

    @property
    def page_table(self) -> np.ndarray:
        """Pages for each sequence, in order."""
        return np.arange(len(self.ids) * -(-self.mask.shape[1] // _PAGE_ROWS)).reshape(len(self.ids), -1)

    @property
    def token_positions(self) -> np.ndarray:
        """The positions in each row, counted from its first token, since padding may come before that."""
        return np.asarray(np.maximum(self.positions - self.mask.argmax(1)[:, None], 0))


class CacheSize(NamedTuple):
    """These are the sizes of a cache that its declaration may leave open."""

    head_size: int
    empty_length: int = 0
    """The rows that it has before any token. A cache for a sliding window always has the window's."""


def with_cache_sizes(inputs: Sequence[Input], cache_sizes: Mapping[str, CacheSize]) -> list[Input]:
    """Return the inputs with these caches' empty lengths, and their last dimension fixed where that is no length."""
    if is_paged(spec.name for spec in inputs):
        return [replace(spec, is_paged=True) for spec in inputs]

    def sized(spec: Input, size: CacheSize) -> Input:
        if spec.shape and spec.fixed(-1) is None and len(_open_axes(spec)) > 1:
            spec = replace(spec, shape=(*spec.shape[:-1], size.head_size))
        return replace(spec, empty_length=size.empty_length)

    return [sized(spec, cache_sizes[spec.name]) if spec.name in cache_sizes else spec for spec in inputs]


def length_axis(cache: Input) -> int | None:
    """Return the axis along which a cache grows, or None unless exactly one dynamic axis is not the batch."""
    axes = [0] if cache.is_paged else _open_axes(cache)
    return axes[0] if len(axes) == 1 else None


def _open_axes(cache: Input) -> list[int]:
    """List the dynamic axes but the batch, which is the first of them if its place or its name says so."""
    names = {axis: size for axis, size in enumerate(cache.shape or ()) if isinstance(size, str)}
    first = min(names, default=0)
    # Older exports stack keys and values on an axis before the batch.
    is_batch = first == 0 or (first == 1 and len(cache.shape or ()) == 5)
    return [axis for axis, name in names.items() if not (re.match("batch", name) or (axis == first and is_batch))]


def is_cross_cache(name: str) -> bool:
    """Return whether an input holds the keys or values of the encoder's tokens, so that it can't start empty."""
    return role_of(name) is Role.CACHE and bool(re.search("encoder|cross", name))


def is_branch_switch(name: str) -> bool:
    return role_of(name) is Role.SWITCH and name.lower().startswith("use_cache")


def _fit_length(tokens: np.ndarray, spec: Input, padding: int) -> np.ndarray:
    length = spec.fixed(1) or tokens.shape[1]
    return np.pad(tokens[:, :length], [(0, 0), (0, max(0, length - tokens.shape[1]))], constant_values=padding)


def _shifted(tokens: np.ndarray, first: int) -> np.ndarray:
    """A decoder is teacher-forced with the text itself, after a start token."""
    return np.pad(tokens[:, :-1], [(0, 0), (1, 0)], constant_values=first)


def _empty_cache(batch: Batch, spec: Input) -> np.ndarray:
    if spec.is_paged:
        sizes = batch.page_table.size, _PAGE_ROWS, 1, 1
        return np.zeros([spec.fixed(axis) or size for axis, size in enumerate(sizes)], spec.dtype)
    shape = [size if isinstance(size, int) else len(batch.ids) for size in spec.shape or ()]
    shape = [spec.empty_length if axis == length_axis(spec) else size for axis, size in enumerate(shape)]
    return np.zeros(shape, spec.dtype)


def _switch(batch: Batch, spec: Input) -> np.ndarray:
    is_cached = batch.mask.shape[1] > batch.ids.shape[1]
    return np.full([1] * len(spec.shape or ()), is_cached and is_branch_switch(spec.name), spec.dtype)


FILLERS: dict[Role | None, Callable[[Batch, Input], np.ndarray]] = {
    Role.IDS: lambda batch, spec: batch.ids[batch.is_real] if spec.is_paged else batch.ids,
    Role.MASK: lambda batch, spec: batch.mask,
    Role.TOKEN_TYPES: lambda batch, spec: batch.types,
    Role.POSITIONS: lambda batch, spec: batch.token_positions[batch.is_real if spec.is_paged else ...],
    Role.CACHE_POSITIONS: lambda batch, spec: batch.positions,
    Role.DECODER_IDS: lambda batch, spec: _fit_length(_shifted(batch.ids, batch.pad_id), spec, batch.pad_id),
    Role.DECODER_MASK: lambda batch, spec: _fit_length(_shifted(batch.mask, 1), spec, 0),
    Role.SWITCH: _switch,
    Role.CACHE: _empty_cache,
    Role.OFFSETS: lambda batch, spec: np.cumsum([0, *batch.is_real.sum(1)]),
    Role.PAST_LENGTHS: lambda batch, spec: batch.mask.sum(1) - batch.is_real.sum(1),
    Role.PAGE_TABLE: lambda batch, spec: batch.page_table,
    Role.LENGTH_BOUNDS: lambda batch, spec: np.array([batch.ids.shape[1], batch.mask.shape[1], 0][: spec.fixed(0)]),
    Role.LOGIT_ROWS: lambda batch, spec: np.arange(batch.is_real.sum()),  # Every token is judged.
}
