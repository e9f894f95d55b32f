"""What a comparison found."""

from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from mixq_onnx.comparison.tasks.classes import Flip
from mixq_onnx.comparison.tasks.continuations import Continuation
from mixq_onnx.comparison.tasks.ranks import Reordered
from mixq_onnx.metrics.outputs import OutputMetrics
from mixq_onnx.support.version import WRITTEN_BY

REPORT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class LayerError:
    """An error is the norm of the difference over the norm of the source layer's output."""

    name: str
    weight: str
    """Its name in the source, which may say more than the node's."""
    scheme: str
    n: int
    k: int
    source_bytes: int
    quantized_bytes: int
    own_error: float | None
    accumulated_error: float | None
    problem: str | None
    """Why an error is missing."""
    outlier_columns: tuple[int, ...] = field(repr=False)
    column_peaks: np.ndarray | None = field(repr=False, compare=False)
    """[K]: the largest magnitude of each input column in the source model. Not part of the JSON."""


@dataclass(frozen=True)
class Trial:
    """The text in a shape that its samples lack, such as a padded batch."""

    name: str
    skipped: str | None = None
    """Why it wasn't judged: the source itself fails on it."""
    failure: str | None = None
    """Why the quantized model can't run it. Wrong values show in the outputs' worst parts."""


@dataclass(frozen=True)
class Rerouting:
    """How many tokens one mixture sends to other experts than it does in the source."""

    mixture: str
    tokens: int
    changed: int


def ranked(layers: tuple[LayerError, ...], error: str) -> list[LayerError]:
    """Those for which the named error was measured, the worst first."""
    return sorted((x for x in layers if getattr(x, error) is not None), key=lambda x: -getattr(x, error))


@dataclass(frozen=True, kw_only=True)
class Report:
    """These are the findings that the JSON, the page and the terminal show."""

    source: str
    quantized: str
    source_bytes: int
    quantized_bytes: int
    backend: str
    samples: int
    thresholds: dict[str, float]
    outputs: dict[str, OutputMetrics]
    failures: tuple[str, ...]
    trials: tuple[Trial, ...] = field(default=(), repr=False)
    layers: tuple[LayerError, ...] = field(default=(), repr=False)
    """In the order of the graph. Empty unless asked for."""
    rerouting: tuple[Rerouting, ...] = field(default=(), repr=False)
    flips: tuple[Flip, ...] = field(default=(), repr=False)
    reordered: tuple[Reordered, ...] = field(default=(), repr=False)
    continuations: tuple[Continuation, ...] = field(default=(), repr=False)

    @property
    def passed(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        """So that `assert compare(...)` is a real check."""
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        """The report that `--json` writes."""
        report: dict[str, Any] = {"version": REPORT_VERSION, **WRITTEN_BY, "passed": self.passed, **asdict(self)}
        for layer in report["layers"]:
            del layer["column_peaks"]
        return report
