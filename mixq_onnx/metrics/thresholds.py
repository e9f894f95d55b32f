"""This module decides whether a comparison passes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace

from mixq_onnx.metrics.outputs import OutputMetrics
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.wording import flag

# Each threshold: its default, the range that makes sense, and the metrics that it bounds.
_RULES: dict[str, tuple[float | None, tuple[float, float], tuple[str, ...]]] = {
    "min_cosine": (0.99, (-1, 1), ("cosine", "pooled_cosine")),
    "min_snr": (15.0, (-math.inf, math.inf), ("snr_db",)),  # The cosine alone is blind to a wrong scale.
    "max_error": (None, (0, math.inf), ("max_error",)),
    "max_kl": (0.05, (0, math.inf), ("kl",)),
    "min_top1": (None, (0, 1), ("top1",)),
    "min_exact": (0.9, (0, 1), ("exact",)),
    "min_sample_snr": (6.0, (-math.inf, math.inf), ("sample_snr_db",)),
    "min_position_snr": (0.0, (-math.inf, math.inf), ("position_snr_db",)),
    "min_channel_snr": (6.0, (-math.inf, math.inf), ("channel_snr_db", "recurring_snr_db", "variation_snr_db")),
    "max_sample_kl": (0.5, (0, math.inf), ("sample_kl",)),
    "max_position_kl": (3.0, (0, math.inf), ("position_kl",)),
    "min_worst_exact": (0.5, (0, 1), ("worst_exact",)),
    "max_accuracy_drop": (None, (-1, 1), ("accuracy_drop",)),
    "min_rank_agreement": (None, (0, 1), ("rank_agreement",)),
    "min_same_order": (None, (0, 1), ("same_order",)),
    "min_neighbour_overlap": (None, (0, 1), ("neighbour_overlap",)),
    "min_same_tokens": (None, (0, 1), ("same_tokens",)),
    "min_same_detections": (0.8, (0, 1), ("same_detections",)),
    "min_box_iou": (0.85, (0, 1), ("box_iou",)),
}
# The threshold of the mean that goes with each threshold of a worst part.
_MEANS = {
    **dict.fromkeys(("min_sample_snr", "min_position_snr", "min_channel_snr"), "min_snr"),
    **dict.fromkeys(("max_sample_kl", "max_position_kl"), "max_kl"),
    "min_worst_exact": "min_exact",
}
_NEEDS = {
    "min_sample_snr": "a float output with one row for each sample, or at least 256 values",
    "min_channel_snr": "a float output with at least 8 rows in all",
    "max_sample_kl": "logits at 16 or more positions of a sample",
    "max_accuracy_drop": "a classifier, and --label-column or a folder for each class",
    "min_rank_agreement": "one score for each sample, and samples whose scores differ",
    "min_same_order": "one score for each sample, and --group-column",
    "min_neighbour_overlap": "embeddings of at least 12 different samples",
    "min_same_tokens": "a decoder, text or sound as the data, and the backend ort or cuda",
    **dict.fromkeys(("min_same_detections", "min_box_iou"), "a detector, and pictures in which it finds objects"),
}


@dataclass(frozen=True)
class Thresholds:
    """A threshold that is None has its default."""

    min_cosine: float | None = None
    min_snr: float | None = None
    max_error: float | None = None
    max_kl: float | None = None
    min_top1: float | None = None
    min_exact: float | None = None
    max_accuracy_drop: float | None = None
    min_rank_agreement: float | None = None
    min_same_order: float | None = None
    min_neighbour_overlap: float | None = None
    min_same_tokens: float | None = None
    min_sample_snr: float | None = None
    min_position_snr: float | None = None
    min_channel_snr: float | None = None
    max_sample_kl: float | None = None
    max_position_kl: float | None = None
    min_worst_exact: float | None = None
    min_same_detections: float | None = None
    min_box_iou: float | None = None

    def __post_init__(self) -> None:
        for name, value in self._given().items():
            low, high = _RULES[name][1]
            if not (math.isfinite(value) and low <= value <= high):
                raise MixQError(f"{flag(name)} must be a finite number from {low} to {high}, not {value}")

    def over(self, defaults: "Thresholds") -> "Thresholds":
        """Return these thresholds, and the defaults for the others.

        Whoever loosens the limit on a mean expects a coarse model. Its worst parts then get the defaults of such a one,
        and are never held to more than the mean.
        """
        usual, given, coarse = defaults.limits(), self._given(), COARSE.limits()
        loosened = {
            part: _looser(part, coarse[part], given[mean])
            for part, mean in _MEANS.items()
            if mean in given and _looser(mean, usual[mean], given[mean]) != usual[mean]
        }
        return replace(defaults, **(loosened | given))

    def limits(self) -> dict[str, float]:
        """Return the thresholds in force."""
        return {name: default for name, (default, _, _) in _RULES.items() if default is not None} | self._given()

    def applied(self, outputs: Sequence[OutputMetrics]) -> dict[str, float]:
        """Return the thresholds that bound a metric of some output."""
        return {
            name: limit
            for name, limit in self.limits().items()
            if any(getattr(output, metric) is not None for output in outputs for metric in _RULES[name][2])
        }

    def failures(self, outputs: Iterable[OutputMetrics]) -> tuple[str, ...]:
        """Return one sentence for each limit that an output misses."""
        outputs = tuple(outputs)
        if all(output.problem is output.cosine is output.exact is None for output in outputs):
            return ("nothing was compared: every output is empty",)
        return tuple(f"{output.name}: {failure}" for output in outputs for failure in self._missed(output))

    def check_applicable(self, outputs: Sequence[OutputMetrics]) -> None:
        """Raise if a threshold bounds nothing, since such a gate would pass for ever."""
        if any(output.problem for output in outputs):
            return
        for name in self._given():
            if name not in self.applied(outputs):
                raise MixQError(f"{flag(name)} applies to none of the model's outputs.{_hint(name, outputs)}")

    def _given(self) -> dict[str, float]:
        return {name: value for name, value in asdict(self).items() if value is not None}

    def _missed(self, output: OutputMetrics) -> Iterator[str]:
        if output.problem:
            yield f"{output.problem}{_where(output, 'problem')}"
        for name, limit in self.limits().items():
            is_floor = name.startswith("min")
            for metric in _RULES[name][2]:
                value = getattr(output, metric)
                if value is not None and not (value >= limit if is_floor else value <= limit):
                    missed = f"{'below' if is_floor else 'above'} {limit:.8g} ({flag(name)})"
                    yield f"{metric} {value:.8g} is {missed}{_where(output, metric)}"


COARSE = Thresholds(
    min_cosine=0.95,
    min_snr=10,
    max_kl=0.25,
    min_exact=0.7,
    min_sample_snr=2,
    min_position_snr=-4,
    min_channel_snr=1.5,
    max_sample_kl=2,
    max_position_kl=15,
    min_worst_exact=0.3,
    min_same_detections=0.5,
    min_box_iou=0.7,
)
"""The defaults for a model with 4-bit layers."""


def _looser(name: str, first: float, second: float) -> float:
    return min(first, second) if name.startswith("min") else max(first, second)


def _where(output: OutputMetrics, metric: str) -> str:
    return f", for {output.places[metric]}" if metric in output.places else ""


def _hint(name: str, outputs: Sequence[OutputMetrics]) -> str:
    if name in _NEEDS:
        return f" It needs {_NEEDS[name]}."
    if name not in ("max_kl", "max_position_kl", "min_top1"):
        return ""
    if any(output.rank_agreement is not None for output in outputs):
        return " The model gives one score for each sample, so use --min-rank-agreement."
    return " It needs logits of two or more classes, which --logits NAME can name."
