"""This module defines an accuracy budget, and keeps samples out of calibration to confirm it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from mixq_onnx.data import Feeds
from mixq_onnx.metrics.outputs import OutputMetrics
from mixq_onnx.support.errors import MixQError

_HELD_OUT_EVERY, _MOST_HELD_OUT = 4, 32


@dataclass(frozen=True)
class Budget:
    max_kl: float | None
    min_cosine: float | None

    def __post_init__(self) -> None:
        if self.max_kl is not None and not 0 < self.max_kl < math.inf:
            raise MixQError(f"--max-kl is a number above 0, such as 0.01, not {self.max_kl}")
        if self.min_cosine is not None and not 0 < self.min_cosine < 1:
            raise MixQError(f"--min-cosine is a number between 0 and 1, such as 0.999, not {self.min_cosine}")

    def __str__(self) -> str:
        flags = {"--max-kl": self.max_kl, "--min-cosine": self.min_cosine}
        return " ".join(f"{flag} {value:.10g}" for flag, value in flags.items() if value is not None)

    def spent(self, outputs: Sequence[OutputMetrics]) -> float:
        """Return the share of the budget that the worst output takes. Small errors add up in it."""
        if any(output.problem for output in outputs):
            return math.inf
        kl, cosine = _worst(outputs)
        shares = [0.0]
        if self.max_kl is not None and kl is not None:
            shares.append(kl / self.max_kl)
        if self.min_cosine is not None and cosine is not None:
            shares.append((1 - cosine) / (1 - self.min_cosine))
        return max(shares)

    def describe(self, outputs: Sequence[OutputMetrics]) -> str:
        if problems := [output.problem for output in outputs if output.problem]:
            return problems[0]
        kl, cosine = _worst(outputs)
        figures = [f"KL {kl:.3g}"] if self.max_kl is not None else []
        return " and ".join(figures + ([f"cosine {cosine:.8g}"] if self.min_cosine is not None else []))

    def check_applies(self, source: Sequence[OutputMetrics], model_name: str) -> None:
        """`source` is the model measured against itself."""
        if problems := [output.problem for output in source if output.problem]:
            raise MixQError(f"{self} can't be measured on {model_name}: {problems[0]}")
        kl, cosine = _worst(source)
        if self.max_kl is not None and kl is None:
            raise MixQError(f"--max-kl needs logits, and {model_name} has no such output; use --min-cosine")
        if self.min_cosine is not None and cosine is None:
            raise MixQError(f"--min-cosine needs a float output, and {model_name} gives none")


def hold_out(feeds: Feeds) -> tuple[Feeds, Feeds]:
    """Return the samples to calibrate on, and the evenly spaced ones that are kept out."""
    if len(feeds) < 2:
        raise MixQError("a budget, and its plan, keep some samples out of calibration, so --calib needs 2 or more")
    count = min(max(1, len(feeds) // _HELD_OUT_EVERY), _MOST_HELD_OUT)
    out = [(index + 1) * len(feeds) // count - 1 for index in range(count)]
    rest = [sample for index, sample in enumerate(feeds.samples) if index not in out]
    return Feeds(rest, feeds.inputs), Feeds([feeds.samples[index] for index in out], feeds.inputs)


def output_error(outputs: Sequence[OutputMetrics]) -> float:
    """Return the KL of a model that has logits, and for any other how far its cosine is from 1."""
    if any(output.problem for output in outputs):
        return math.inf
    kl, cosine = _worst(outputs)
    return kl if kl is not None else 1 - cosine if cosine is not None else 0.0


def _worst(outputs: Sequence[OutputMetrics]) -> tuple[float | None, float | None]:
    """Return the largest KL and the smallest cosine, of those that `mixq compare` bounds by the same flags."""
    cosines = [value for output in outputs for value in (output.cosine, output.pooled_cosine) if value is not None]
    return max((output.kl for output in outputs if output.kl is not None), default=None), min(cosines, default=None)
