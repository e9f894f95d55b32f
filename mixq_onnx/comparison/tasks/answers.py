"""Keeping each sample's class, score or embedding, and measuring the task that it serves."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
from onnx import ValueInfoProto

from mixq_onnx.comparison.tasks import classes, neighbours, ranks
from mixq_onnx.data import Feed, Feeds
from mixq_onnx.data.dataset import Columns
from mixq_onnx.data.feeds import Record, Sample
from mixq_onnx.data.inputs import is_float
from mixq_onnx.metrics.outputs import SMALLEST_VOCABULARY
from mixq_onnx.metrics.positions import Tokens
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.wording import listed


class _Kind(Enum):
    CLASSES = auto()
    SCORES = auto()
    EMBEDDINGS = auto()


@dataclass(frozen=True)
class Findings:
    metrics: dict[str, float] = field(default_factory=dict)
    """By their names in OutputMetrics."""
    flips: tuple[classes.Flip, ...] = ()
    reordered: tuple[ranks.Reordered, ...] = ()


class Answers:
    """Call `add` for each sample, then `result`. It follows one output, whose shape tells the task."""

    def __init__(
        self,
        outputs: Sequence[ValueInfoProto],
        logits: Sequence[str],
        feeds: Feeds,
        columns: Columns,
        names: Mapping[int, str],
    ) -> None:
        every = [value.name for value in outputs]
        scoring = [*logits, *(name for name in every if "logit" in name.lower())]
        pooled = [name for name in every if re.search("^(?!token).*embed", name)]
        self.output = [*scoring, *pooled, *every][0]
        self._is_logits = bool(scoring or columns.label)
        self._feeds, self._columns, self._names = feeds, columns, names
        self._kind: _Kind | None = None
        self._width, self._labels = 0, list[int]()
        self._records, self._source, self._quantized = list[Record](), list[np.ndarray](), list[np.ndarray]()

    def add(self, index: int, feed: Feed, expected: Feed, actual: Feed) -> None:
        source, quantized = expected[self.output], actual[self.output]
        if index == 0:
            self._begin(source)
        elif self._kind and (self._kind_of(source), _width(source)) != (self._kind, self._width):
            self._kind = None  # That axis counts tokens.
        if self._kind and source.shape != np.shape(quantized):
            self._kind = None
        if self._kind is None or (self._kind is _Kind.EMBEDDINGS and len(self._records) >= neighbours.MOST_SAMPLES):
            return
        records = _records(self._feeds.samples[index], len(source))
        self._records += records
        for kept, values in ((self._source, source), (self._quantized, quantized)):
            kept.append(self._reduced(values, feed)[: len(records)].copy())

    def result(self) -> Findings:
        if self._kind is None or not self._records:
            return Findings()
        source, quantized = np.concatenate(self._source), np.concatenate(self._quantized)
        if self._kind is _Kind.CLASSES:
            labels = self._labels if len(self._labels) == len(source) else []
            metrics = classes.accuracies(source, quantized, labels) if labels else {}
            return Findings(metrics, flips=classes.flips(source, quantized, self._records, labels, self._names))
        if not (np.isfinite(source).all() and np.isfinite(quantized).all()):
            return Findings()
        if self._kind is _Kind.SCORES:
            metrics, reordered = ranks.rank_metrics(source, quantized, [record.group for record in self._records])
            if self._columns.group and not metrics:
                raise MixQError(f"--group-column {self._columns.group}: no group has two samples with different scores")
            return Findings(metrics, reordered=reordered)
        overlap = neighbours.neighbour_overlap(source[: neighbours.MOST_SAMPLES], quantized[: neighbours.MOST_SAMPLES])
        return Findings({} if overlap is None else {"neighbour_overlap": overlap})

    def _begin(self, first: np.ndarray) -> None:
        """Settle the task on the first sample, so that wrong labels are refused before the long work."""
        self._kind = self._kind_of(first)
        self._width = _width(first) if self._kind else 0
        needs = {"label": (self._columns.label, _Kind.CLASSES, "a score for each of several classes")}
        needs["group"] = self._columns.group, _Kind.SCORES, "one score for each sample"
        for flag, (named, kind, what) in needs.items():
            if named and self._kind is not kind:
                shape = list(first.shape) if isinstance(first, np.ndarray) else "of a sequence"
                raise MixQError(
                    f"--{flag}-column needs an output with {what}, but {listed([self.output])} has the shape {shape}. "
                    "--logits NAME chooses another."
                )
        if self._kind is _Kind.CLASSES:
            records = [record for sample in self._feeds.samples for record in sample.records]
            self._labels = classes.class_numbers(records, self._names, self._width, required=bool(self._columns.label))

    def _kind_of(self, values: np.ndarray) -> _Kind | None:
        if not isinstance(values, np.ndarray) or not is_float(values.dtype) or re.match("start|end", self.output):
            return None
        if values.ndim in (1, 2) and _width(values) == 1:
            return _Kind.SCORES
        if self._is_logits or (values.ndim == 2 and len(self._names) == _width(values) and "embed" not in self.output):
            return _Kind.CLASSES if values.ndim == 2 and values.size else None
        return _Kind.EMBEDDINGS if values.ndim in (2, 3) and 1 < _width(values) < SMALLEST_VOCABULARY else None

    def _reduced(self, values: np.ndarray, feed: Feed) -> np.ndarray:
        """Return each row's class, score or vector."""
        if self._kind is _Kind.CLASSES:
            return np.asarray(values.argmax(1))
        if self._kind is _Kind.SCORES:
            return values.astype(np.float64).ravel()
        if values.ndim == 2:
            return values.astype(np.float32)
        real = Tokens.of(feed, self.output).real(self.output, values.shape, False)
        return np.asarray(values.sum(1, np.float32, where=True if real is None else real[..., None]))


def _width(values: np.ndarray) -> int:
    return values.shape[-1] if values.ndim > 1 else 1


def _records(sample: Sample, rows: int) -> Sequence[Record]:
    if 0 < len(sample.records) <= rows:
        return sample.records
    return [Record(sample.origin if rows == 1 else f"{sample.origin}, row {row}") for row in range(rows)]
