"""A collection of samples that are read only when used."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, overload

import numpy as np

from mixq_onnx.data.inputs import Input, conform

Feed = dict[str, np.ndarray]
T = TypeVar("T")


@dataclass(frozen=True)
class Record:
    """One row of a sample's batch as the user gave it: a line, a table's row, a picture or a sound."""

    origin: str
    texts: tuple[str, ...] = ()
    """One text, or two for a pair."""
    label: str | None = None
    group: str | None = None
    turns: tuple[dict[str, Any], ...] = field(default=(), compare=False)
    """The messages of a chat. Its text is then these in plain words, until a chat template has been applied."""


@dataclass(frozen=True)
class Sample:
    origin: str
    """The file, and the place in it, as messages name them."""
    read: Callable[[], Any]
    records: tuple[Record, ...] = ()
    """One for each row of the batch, but for rows that only fill it up. Arrays have none."""


@dataclass(frozen=True, repr=False)
class Feeds(Sequence[Feed]):
    """Samples that fit a model's inputs. A slice is again a `Feeds`."""

    samples: Sequence[Sample]
    inputs: Sequence[Input]

    def __len__(self) -> int:
        return len(self.samples)

    @overload
    def __getitem__(self, index: int) -> Feed: ...
    @overload
    def __getitem__(self, index: slice) -> "Feeds": ...
    def __getitem__(self, index: int | slice) -> "Feed | Feeds":
        if isinstance(index, slice):
            return Feeds(self.samples[index], self.inputs)
        sample = self.samples[index]
        return conform(sample.read(), self.inputs, sample.origin)

    def __iter__(self) -> Iterator[Feed]:
        return (self[index] for index in range(len(self)))

    @property
    def names(self) -> list[str]:
        """The inputs that every feed has."""
        return [spec.name for spec in self.inputs]

    def spaced(self, count: int) -> "Feeds":
        return Feeds(spaced(self.samples, count), self.inputs)

    def origin(self, index: int) -> str:
        """Where a sample came from, for a message about it."""
        return self.samples[index].origin


def spaced(items: Sequence[T], count: int | None) -> list[T]:
    """At most `count` items, evenly spaced from the first to the last."""
    if count is None or count >= len(items):
        return list(items)
    return [items[index] for index in np.linspace(0, len(items) - 1, count).astype(int)]
