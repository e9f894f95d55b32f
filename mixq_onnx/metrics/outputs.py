"""This module accumulates the error of each output, one sample at a time."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx

from mixq_onnx.data.inputs import is_float
from mixq_onnx.metrics.agreement import Agreement
from mixq_onnx.metrics.detections import Detections
from mixq_onnx.metrics.positions import Tokens
from mixq_onnx.metrics.rows import Rows
from mixq_onnx.metrics.sums import ErrorSums, LogitSums, Mean, cosine, perplexity
from mixq_onnx.metrics.worst import WorstParts

_CHUNK = 1 << 17  # Elements widened to float64 at a time.
SMALLEST_VOCABULARY = 20_000  # Wider than any hidden state, so such an output is logits whatever its name.


@dataclass(frozen=True)
class OutputMetrics:
    """These are one output's metrics over all samples. One that doesn't apply is None; docs/compare.md defines them."""

    name: str
    cosine: float | None = None
    snr_db: float | None = None
    max_error: float | None = None
    pooled_cosine: float | None = None
    kl: float | None = None
    top1: float | None = None
    source_perplexity: float | None = None
    perplexity: float | None = None
    exact: float | None = None
    """The share of equal elements, for an output that isn't float."""
    problem: str | None = None
    """Why the output couldn't be measured: NaN, infinity or another shape. It then has no metrics, and never passes."""
    # Only `compare` measures these, for the output that serves the model's task.
    source_accuracy: float | None = None
    accuracy: float | None = None
    accuracy_drop: float | None = None
    rank_agreement: float | None = None
    same_order: float | None = None
    same_best: float | None = None
    neighbour_overlap: float | None = None
    same_tokens: float | None = None
    # For a detector's boxes.
    detections: int | None = None
    """The number of objects of which either model is confident."""
    same_detections: float | None = None
    box_iou: float | None = None
    # The worst parts, which a mean would hide.
    sample_snr_db: float | None = None
    position_snr_db: float | None = None
    recurring_snr_db: float | None = None
    channel_snr_db: float | None = None
    variation_snr_db: float | None = None
    sample_kl: float | None = None
    position_kl: float | None = None
    worst_exact: float | None = None
    places: dict[str, str] = field(default_factory=dict, repr=False, hash=False)
    """Where each of those is, and the problem, by the name of its field."""


class Accumulator:
    """Call `add` for each sample, then `result`. Memory doesn't grow with the samples."""

    def __init__(
        self, outputs: Iterable[onnx.ValueInfoProto] = (), *, logits: Iterable[str] = (), proved_masks: bool = False
    ) -> None:
        """`outputs` tells a token axis from a feature axis. `logits` names logits that are called otherwise.

        `proved_masks` says that the graph has shown each mask to mean what its name says.
        """
        self._dynamic_width = {
            info.name for info in outputs if any(dim.dim_param for dim in info.type.tensor_type.shape.dim[1:2])
        }
        self._logits, self._proved_masks = set(logits), proved_masks
        self._outputs: dict[str, _Output] = {}
        self._detections = Detections()
        self._samples = 0

    def add(
        self,
        feed: Mapping[str, np.ndarray],
        expected: Mapping[str, np.ndarray],
        actual: Mapping[str, np.ndarray],
        origin: str | None = None,
        *,
        is_trial: bool = False,
    ) -> None:
        """Add a sample, which messages call `origin`. A trial counts only among the worst parts."""
        origin, self._samples = origin or f"sample {self._samples}", self._samples + 1
        actual, queries = self._detections.add(feed, expected, actual, origin)
        sequences: dict[bool, Tokens] = {}  # A decoder has dozens of outputs, along two sequences at most.
        for name, source in expected.items():
            if getattr(actual[name], "dtype", None) == np.int8 and is_float(source.dtype):
                continue  # These are the codes of an INT8 cache, whose error shows in the logits.
            if name not in self._outputs:
                self._outputs[name] = _Output(name, name in self._logits, name in self._dynamic_width)
            if (side := "encoder" in name) not in sequences:
                sequences[side] = Tokens.of(feed, name, proved_masks=self._proved_masks)
            self._outputs[name].add(_Sample(origin, sequences[side], is_trial, queries.get(name)), source, actual[name])

    def result(self) -> tuple[OutputMetrics, ...]:
        outputs, found = {name: output.result() for name, output in self._outputs.items()}, self._detections
        if found.output and not (boxes := outputs[found.output]).problem:
            places = boxes.places | ({"same_detections": found.place} if found.place else {})
            outputs[found.output] = replace(boxes, **found.metrics(), places=places)
        return tuple(outputs.values())


@dataclass(frozen=True)
class _Sample:
    origin: str
    tokens: Tokens
    is_trial: bool
    queries: np.ndarray | None
    """[batch, queries]: which rows of a detector's output are judged."""


class _Output:
    def __init__(self, name: str, named_logits: bool, dynamic_width: bool) -> None:
        self.name, self.dynamic_width = name, dynamic_width
        self.named_logits = named_logits or "logit" in name.lower()
        self.error, self.logits, self.pooled, self.exact = ErrorSums(), LogitSums(), Mean(), Mean()
        self.parts, self.agreement = WorstParts(), Agreement()
        self.measured = False
        self.problem: str | None = None
        self.problem_place = ""

    def add(self, sample: _Sample, expected: np.ndarray, actual: np.ndarray) -> None:
        if self.problem:
            return
        self.problem_place = sample.origin
        if isinstance(expected, list) and isinstance(actual, list):  # An ONNX sequence.
            if len(expected) != len(actual):
                self.problem = f"{len(actual)} tensors where the source gives {len(expected)}"
            for pair in zip(expected, actual, strict=False):
                self.add(sample, *pair)
            return
        expected, actual = np.asarray(expected), np.asarray(actual)
        if expected.shape != actual.shape:
            self.problem = f"shape {list(actual.shape)} where the source gives {list(expected.shape)}"
        if self.problem or not expected.size:
            return
        rows = Rows.of(self.name, expected.shape, sample.tokens, self.dynamic_width, sample.origin)
        if sample.queries is not None:
            rows = Rows(sample.queries, sample.origin, has_heads=False)
        if is_float(expected.dtype):
            self._add_floats(sample, rows, expected, actual)
        else:
            self._add_exact(sample, rows, rows.arrange(expected), rows.arrange(actual))

    def _add_exact(self, sample: _Sample, rows: Rows, expected: np.ndarray, actual: np.ndarray) -> None:
        if not sample.is_trial:
            self.exact.add(np.asarray(expected == actual)[rows.real])
        # Without a token axis, as in generated ids [batch, new tokens], the last axis has the positions.
        positions = np.indices(expected.shape[1:])[0 if expected.shape[1] > 1 else 1]
        for row, keep in enumerate(rows.real):
            if keep.any():
                source, quantized, at = (array[keep].ravel() for array in (expected[row], actual[row], positions))
                self.agreement.add(source, quantized, at, rows.place(row))

    def _add_floats(self, sample: _Sample, rows: Rows, expected: np.ndarray, actual: np.ndarray) -> None:
        shape, width = expected.shape, expected.shape[-1] if expected.size > len(rows.real) else 1
        is_logits = width > 1 and (self.named_logits or (len(shape) == 3 and width >= SMALLEST_VOCABULARY))
        expected, actual = rows.arrange(expected), rows.arrange(actual)
        self.problem = _not_finite_at_padding(expected, actual, rows.real)
        logits = LogitSums() if sample.is_trial else self.logits
        following = sample.tokens.following(shape, rows.real) if is_logits else None
        over_tokens = is_logits and expected.shape[-1] == 1  # As in a span's start, the softmax runs along the tokens.
        sums = []
        for where in rows.chunks(max(1, _CHUNK // expected.shape[-1])):
            source, quantized = expected[where].astype(np.float64), actual[where].astype(np.float64)
            finite = np.isfinite(source) & np.isfinite(quantized)
            if not finite.all():
                self.problem = _not_finite(source[~finite], quantized[~finite]) or self.problem
            if self.problem:
                return
            if is_logits and not over_tokens:
                tokens = None if following is None else following[where]
                kl = logits.add(source.reshape(-1, width), quantized.reshape(-1, width), tokens)
                sums.append(kl.reshape(len(source), -1).max(1))
            if not finite.all():
                source[~finite] = quantized[~finite] = 0
            if not sample.is_trial:
                self.error.add(source, quantized)
                self.measured = True
            self.parts.add_chunk(source, quantized, is_logits=is_logits, is_trial=sample.is_trial)
        self.parts.end_sample(rows, expected.shape[-1], is_trial=sample.is_trial)
        if over_tokens:
            for row in np.flatnonzero(rows.lengths).tolist():
                source, quantized = (array[row, rows.real[row]].astype(np.float64).T for array in (expected, actual))
                self.parts.add_one_kl(float(logits.add(source, quantized, None)[0]), rows.place(row))
        elif is_logits:
            self.parts.add_kl(rows, np.concatenate(sums))
        elif len(shape) == 3 and not sample.is_trial:
            self._add_pooled(expected, actual, rows.real)

    def _add_pooled(self, expected: np.ndarray, actual: np.ndarray, real: np.ndarray) -> None:
        for source, quantized, keep in zip(expected, actual, real, strict=True):
            a, b = (rows[keep].astype(np.float64).sum(0) for rows in (source, quantized))
            if keep.any() and np.isfinite(a).all():
                self.pooled.add(np.array(cosine(a @ b, a @ a, b @ b)))

    def result(self) -> OutputMetrics:
        if self.problem:
            return OutputMetrics(self.name, problem=self.problem, places={"problem": self.problem_place})
        found = {**self.parts.result(), "worst_exact": self.agreement.worst()}
        worst: dict[str, Any] = {name: part.value for name, part in found.items() if part}
        worst["places"] = {name: part.place for name, part in found.items() if part and part.place}
        if not self.measured:
            return OutputMetrics(self.name, exact=self.exact.value, **worst)
        return OutputMetrics(
            self.name,
            cosine=self.error.cosine,
            snr_db=self.error.snr_db,
            max_error=self.error.largest,
            pooled_cosine=self.pooled.value,
            kl=self.logits.kl.value,
            top1=self.logits.top1.value,
            source_perplexity=perplexity(self.logits.source_loss),
            perplexity=perplexity(self.logits.loss),
            **worst,
        )


def _not_finite_at_padding(expected: np.ndarray, actual: np.ndarray, real: np.ndarray) -> str | None:
    """Padding may hold any number. But NaN survives a product with the mask, and so ruins whatever pools it."""
    if real.all():
        return None
    source, quantized = expected[~real], actual[~real]
    fresh = np.isfinite(source) & ~np.isfinite(quantized)
    return f"{_not_finite(source[fresh], quantized[fresh])} at a padded position" if fresh.any() else None


def _not_finite(expected: np.ndarray, actual: np.ndarray) -> str | None:
    """Only -inf in both models is sound: that is how logits rule a token out."""
    for values, model in ((expected, "source"), (actual, "quantized")):
        if np.isnan(values).any():
            return f"NaN in the {model} model's output"
    if (expected == -np.inf).all() and (actual == -np.inf).all():
        return None
    return f"infinity in the {'source' if np.isfinite(actual).all() else 'quantized'} model's output"
