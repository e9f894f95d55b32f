"""A path to samples, together with what else it takes to read them."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from mixq_onnx.data.filling import CacheSize
from mixq_onnx.data.settings import Settings
from mixq_onnx.support.errors import MixQError


@dataclass(frozen=True)
class Columns:
    """The columns of a table that the user named."""

    text: tuple[str, ...] = ()
    label: str | None = None
    group: str | None = None

    def __post_init__(self) -> None:
        if len(self.text) > 2:
            raise MixQError(f"--text-column names one column, or two for pairs, but was given {len(self.text)} times")

    @classmethod
    def of(cls, text: str | Sequence[str], label: str | None = None, group: str | None = None) -> Self:
        return cls((text,) if isinstance(text, str) else tuple(text), label, group)

    def refuse(self, origin: object) -> None:
        """Raise if any column is named, for data that is no table."""
        for flag, named in (("text", self.text), ("label", self.label), ("group", self.group)):
            if named:
                raise MixQError(f"{origin}: --{flag}-column applies only to a table: CSV, TSV, Parquet or JSON")


@dataclass(frozen=True)
class Dataset(os.PathLike):
    """It passes for its path, so it goes wherever data can be named."""

    path: str
    columns: Columns = field(default_factory=Columns)
    settings: Settings = field(default_factory=Settings)
    """Those of the model that the samples are for."""
    cache_sizes: Mapping[str, CacheSize] = field(default_factory=dict)
    """Those of each cache input for which the graph or the configuration tells them."""
    kind: str | None = None
    """Which files to take from a folder that has several kinds, for a model that has a graph for each."""

    def __fspath__(self) -> str:
        return self.path
