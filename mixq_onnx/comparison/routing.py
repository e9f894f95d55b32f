"""How often rounding sends a token to other experts than the source does."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from mixq_onnx.comparison.report import Rerouting
from mixq_onnx.comparison.taps import Rows, choices_of
from mixq_onnx.data import Feed, Feeds
from mixq_onnx.execution.cpu import runtime_errors
from mixq_onnx.graph.experts import Mixture, float_mixtures, quantized_mixtures
from mixq_onnx.graph.model import Model
from mixq_onnx.metrics.positions import real_rows
from mixq_onnx.passes.experts.take import take_experts
from mixq_onnx.quantization.calibration.taps import out_of_reach
from mixq_onnx.support.progress import Progress, tracked

_MOST_SAMPLES = 8  # Both models run once more for them.


@dataclass(frozen=True)
class Routes:
    """These are the experts [T,top_k] that one mixture chose for one sample, in each model."""

    source: np.ndarray
    quantized: np.ndarray
    """A token that the quantized model never saw has -1."""
    real: np.ndarray
    """[T], false for padding."""

    @classmethod
    def of(cls, feed: Feed, source: np.ndarray, quantized: np.ndarray, experts: int) -> Self:
        real, placed = real_rows(feed, len(source)), np.full(source.shape, -1.0)
        if len(quantized) in (len(source), real.sum()):  # In the second case it has removed the padding.
            placed[slice(None) if len(quantized) == len(source) else real] = quantized % experts
        return cls(source % experts, placed, real)

    def changed(self) -> int:
        """Count the real tokens whose experts differ, in whatever order."""
        return int(np.count_nonzero((np.sort(self.source) != np.sort(self.quantized)).any(1) & self.real))

    def tokens_of(self, expert: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the tokens that an expert gets in each model, in the order of its rows."""
        return np.nonzero(self.source == expert)[0], np.nonzero(self.quantized == expert)[0]


def find_rerouting(source: Model, quantized: Model, feeds: Feeds, progress: Progress) -> tuple[Rerouting, ...]:
    """Run two prepared models on the CPU, for the mixtures that both have."""
    if not float_mixtures(source := take_experts(source).model):
        return ()
    quantized = take_experts(quantized).model
    ours, theirs = _in_reach(source), _in_reach(quantized)
    if not (keys := [key for key in ours if key in theirs]):
        return ()
    runs = [
        Rows(model, [choices_of(own[key], model) for key in keys])
        for model, own in ((source, ours), (quantized, theirs))
    ]
    feeds, counts = feeds.spaced(_MOST_SAMPLES), np.zeros((len(keys), 2), int)
    for index, feed in enumerate(tracked(feeds, "Comparing the choices of experts", len(feeds), progress)):
        with runtime_errors(f"{feeds.origin(index)}: the routers can't run this sample"):
            before, after = (rows.run(feed) for rows in runs)
        routes = [Routes.of(feed, before[key], after[key], ours[key].count) for key in keys]
        counts += [(each.real.sum(), each.changed()) for each in routes]
    return tuple(Rerouting(key, *numbers) for key, numbers in zip(keys, counts.tolist(), strict=True))


def _in_reach(model: Model) -> Mapping[str, Mixture]:
    closed, mixtures = out_of_reach(model.proto.graph), (*float_mixtures(model), *quantized_mixtures(model))
    return {mixture.key: mixture for mixture in mixtures if mixture.node.output[0] not in closed}
