"""This module accumulates the error of each output, one sample at a time."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from mixq_onnx.data.inputs import is_float
from mixq_onnx.metrics.positions import Tokens
from mixq_onnx.metrics.sums import ErrorSums, LogitSums, Mean, cosine, perplexity

_CHUNK = 1 << 18  # Elements widened to float64 at a time.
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


class Accumulator:
    """Call `add` for each sample, then `result`. Memory doesn't grow with the samples."""

    def __init__(self, outputs: Iterable[onnx.ValueInfoProto] = (), *, logits: Iterable[str] = ()) -> None:
        """`outputs` tells a token axis from a feature axis. `logits` names logits that are called otherwise."""
        self._dynamic_width = {
            info.name for info in outputs if any(dim.dim_param for dim in info.type.tensor_type.shape.dim[1:2])
        }
        self._logits = set(logits)
        self._outputs: dict[str, _Output] = {}

    def add(
        self, feed: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray], actual: Mapping[str, np.ndarray]
    ) -> None:
        for name, source in expected.items():
            if name not in self._outputs:
                self._outputs[name] = _Output(name, name in self._logits, name in self._dynamic_width)
            self._outputs[name].add(Tokens.of(feed, name), source, actual[name])

    def result(self) -> tuple[OutputMetrics, ...]:
        return tuple(output.result() for output in self._outputs.values())


class _Output:
    def __init__(self, name: str, named_logits: bool, dynamic_width: bool) -> None:
        self.name, self.dynamic_width = name, dynamic_width
        self.named_logits = named_logits or "logit" in name.lower()
        self.error, self.logits, self.pooled, self.exact = ErrorSums(), LogitSums(), Mean(), Mean()
        self.measured = False
        self.problem: str | None = None

    def add(self, tokens: Tokens, expected: np.ndarray, actual: np.ndarray) -> None:
        if isinstance(expected, list) and isinstance(actual, list):  # An ONNX sequence.
            if len(expected) != len(actual):
                self.problem = f"{len(actual)} tensors where the source gives {len(expected)}"
            for pair in zip(expected, actual, strict=False):
                self.add(tokens, *pair)
            return
        expected, actual = np.asarray(expected), np.asarray(actual)
        if expected.shape != actual.shape:
            self.problem = f"shape {list(actual.shape)} where the source gives {list(expected.shape)}"
        if self.problem or not expected.size:
            return
        real = tokens.real(self.name, expected.shape, self.dynamic_width)
        if not is_float(expected.dtype):
            same = np.asarray(expected == actual)
            self.exact.add(same if real is None else same[real])
            return
        width = expected.shape[-1] if expected.ndim else 1
        is_logits = width > 1 and (self.named_logits or (expected.ndim == 3 and width >= SMALLEST_VOCABULARY))
        self._add_rows(expected, actual, real, is_logits, tokens.following(expected.shape, real) if is_logits else None)
        if expected.ndim == 3 and not is_logits and not self.problem:
            self._add_pooled(expected, actual, np.ones(expected.shape[:2], bool) if real is None else real)

    def _add_rows(
        self,
        expected: np.ndarray,
        actual: np.ndarray,
        real: np.ndarray | None,
        is_logits: bool,
        following: np.ndarray | None,
    ) -> None:
        if real is not None and real.ndim == expected.ndim:  # A score per token: the real ones make up a row.
            for source, quantized, keep in zip(expected, actual, real, strict=True):
                if keep.any():
                    self._add_rows(source[keep], quantized[keep], None, is_logits, None)
            return
        shape = np.shape(np.atleast_1d(expected))
        expected, actual = expected.reshape(-1, shape[-1]), actual.reshape(-1, shape[-1])
        rows = np.arange(len(expected))
        if real is not None:
            rows = rows.reshape(shape[:-1])[real].ravel()
        step = max(1, _CHUNK // shape[-1])
        for part in (rows[start : start + step] for start in range(0, len(rows), step)):
            source, quantized = expected[part].astype(np.float64), actual[part].astype(np.float64)
            finite = np.isfinite(source) & np.isfinite(quantized)
            if finite.all():
                self.error.add(source, quantized)
            elif problem := _not_finite(source[~finite], quantized[~finite]):
                self.problem = problem
                return
            else:
                self.error.add(source[finite], quantized[finite])
            self.measured = True
            if is_logits:
                self.logits.add(source, quantized, None if following is None else following.ravel()[part])

    def _add_pooled(self, expected: np.ndarray, actual: np.ndarray, real: np.ndarray) -> None:
        for source, quantized, keep in zip(expected, actual, real, strict=True):
            a, b = (rows[keep].astype(np.float64).sum(0) for rows in (source, quantized))
            if keep.any() and np.isfinite(a).all():
                self.pooled.add(np.array(cosine(a @ b, a @ a, b @ b)))

    def result(self) -> OutputMetrics:
        if self.problem or not self.measured:
            return OutputMetrics(self.name, exact=None if self.problem else self.exact.value, problem=self.problem)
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
        )


def _not_finite(expected: np.ndarray, actual: np.ndarray) -> str | None:
    """Only -inf in both models is sound: that is how logits rule a token out."""
    for values, model in ((expected, "source"), (actual, "quantized")):
        if np.isnan(values).any():
            return f"NaN in the {model} model's output"
    if (expected == -np.inf).all() and (actual == -np.inf).all():
        return None
    return f"infinity in the {'source' if np.isfinite(actual).all() else 'quantized'} model's output"
