"""The worst sample, position and channel of a float output, which a mean over all of them would hide.

Each is judged by its own SNR. A part whose values happen to be near 0 would have a poor one in any quantized model, so
its energy counts as no less than a floor, which follows from the output's typical part. The fewer values a part has,
the likelier that chance is, and the higher the floor.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mixq_onnx.metrics.rows import Rows
from mixq_onnx.metrics.sums import decibels

_FILL, _FILL_OF_A_VOCABULARY, _FILL_TOLERANCE = 100, 1000, 1e-3  # GPT-2's ordinary logits reach -300.
_FEWEST_ROWS, _FEWEST_RECURRENCES = 8, 4  # for a channel, and for a position over all samples
_FEWEST_VALUES, _FEWEST_POSITIONS = 256, 16  # for a sample's SNR, and for its KL
_MANY_CLASSES = 1000
_NEARLY_CONSTANT = 1e-6  # Of an output's energy. Less variation than this may be the runtime's rounding.


@dataclass(frozen=True)
class Worst:
    value: float
    place: str


def _without_fills(expected: np.ndarray, error: np.ndarray, least: float) -> np.ndarray:
    """Zero the huge values on which the models agree, such as the -10,000 that rules a class out.

    Their energy would hide any error in the values beside them.
    """
    if max(expected.max(), -expected.min()) < least:
        return expected
    size = np.abs(expected)
    return np.where((size >= least) & (np.abs(error) <= _FILL_TOLERANCE * size), 0, expected)


class WorstParts:
    """Call `add_chunk` for each chunk of a sample's real rows, in order, and then `end_sample`."""

    def __init__(self) -> None:
        self._samples, self._positions = (_LowestSnr(lambda width: max(4 / width, 1 / 4)) for _ in range(2))
        self._sizes = _LowestSnr(lambda width: max(1 / width**2, 1 / 256))
        self._recurring = _Recurring()
        self._channels: _Channels | None = None
        self._has_channels = True
        self._chunks: list[np.ndarray] = []
        self._kl: dict[str, Worst] = {}

    def add_chunk(self, expected: np.ndarray, actual: np.ndarray, *, is_logits: bool, is_trial: bool) -> None:
        error = actual - expected
        width = expected.shape[1]
        is_vocabulary = is_logits and width >= _MANY_CLASSES
        signal = _without_fills(expected, error, _FILL_OF_A_VOCABULARY if is_vocabulary else _FILL)
        parts = signal, error, actual if signal is expected else signal + error
        squares = np.stack([np.einsum("ij,ij->i", rows, rows) for rows in parts])
        if is_vocabulary:
            # The level of a token's logits means nothing. It wanders in a sound model, and hides a broken one.
            squares = np.maximum(squares - np.square([rows.sum(1) for rows in parts]) / width, 0)
        self._chunks.append(squares)
        if not is_trial and self._has_channels:
            self._channels = self._channels or _Channels(expected[0])
            if self._channels.width == width:
                self._channels.add(expected, error, signal)
            else:  # The last axis counts tokens.
                self._channels, self._has_channels = None, False

    def end_sample(self, rows: Rows, width: int, *, is_trial: bool) -> None:
        (signal, noise, energy), self._chunks = np.concatenate(self._chunks, 1) / width, []
        self._positions.add(signal, noise, width, rows.place_of_real)
        # A position that is lost has 0 dB, and so has a rare token of a sound 4-bit model. But that one keeps its size.
        self._sizes.add(4 * energy, noise, width, rows.place_of_real)
        if rows.real.shape[1] > 1 and not is_trial:
            self._recurring.add(rows, signal, noise, width)
        # A few tokens of few values each are judged only as positions.
        values = width if rows.real.shape[1] == 1 else _FEWEST_VALUES
        if len(large := np.flatnonzero(rows.lengths * width >= values)):
            signal, noise = (rows.means(squares)[large] for squares in (signal, noise))
            self._samples.add(signal, noise, values, lambda index: rows.place(large[index]))

    def add_kl(self, rows: Rows, kl: np.ndarray) -> None:
        """Take the KL of each of a sample's real rows."""
        self.add_one_kl(float(kl.max()), rows.place_of_real(int(kl.argmax())))
        means = np.where(rows.lengths >= _FEWEST_POSITIONS, rows.means(kl), -1)
        if means.max() >= 0:
            self._keep_kl("sample_kl", Worst(float(means.max()), rows.place(int(means.argmax()))))

    def add_one_kl(self, kl: float, place: str) -> None:
        self._keep_kl("position_kl", Worst(kl, place))

    def result(self) -> dict[str, Worst | None]:
        """Return each part by the name of its metric."""
        positions = filter(None, (self._positions.result(), self._sizes.result()))
        position = min(positions, key=lambda part: part.value, default=None)
        found = {"sample_snr_db": self._samples.result(), "position_snr_db": position, **self._kl}
        found["recurring_snr_db"] = self._recurring.worst()
        if self._channels:
            found |= {"channel_snr_db": self._channels.worst(), "variation_snr_db": self._channels.variation()}
        return found

    def _keep_kl(self, metric: str, found: Worst) -> None:
        if metric not in self._kl or found.value > self._kl[metric].value:
            self._kl[metric] = found


class _LowestSnr:
    """This finds the sample, or the position, with the lowest SNR.

    The floor is known only at the end, so it keeps each part that may turn out worst: those few for which no other has
    both less signal and more noise.
    """

    def __init__(self, floor: Callable[[float], float]) -> None:
        """`floor` gives the share of the typical energy that a part of so many values counts as at least."""
        self._floor = floor
        self._signal, self._noise, self._places = np.empty(0), np.empty(0), list[str]()
        self._count, self._total, self._log_total, self._values = 0, 0.0, 0.0, 0

    def add(self, signal: np.ndarray, noise: np.ndarray, width: int, place: Callable[[int], str]) -> None:
        """Take the mean squares of parts with `width` values each. `place` names a part by its index."""
        lit = signal[signal > 0]
        self._count, self._values = self._count + len(lit), self._values + width * len(lit)
        self._total, self._log_total = self._total + lit.sum(), self._log_total + np.log(lit).sum()
        known = len(self._places)
        signal, noise = np.concatenate([self._signal, signal]), np.concatenate([self._noise, noise])
        order = np.lexsort((-noise, signal))
        kept = order[np.diff(np.maximum.accumulate(noise[order]), prepend=-1) > 0]
        self._signal, self._noise = signal[kept], noise[kept]
        self._places = [self._places[index] if index < known else place(index - known) for index in kept]

    def result(self) -> Worst | None:
        if not self._places:
            return None
        floor = 0.0
        if self._count:  # The geometric mean is typical even beside a first token with 1,000 times the energy.
            typical, width = math.exp(self._log_total / self._count), self._values / self._count
            floor = min(self._total / self._count, typical * self._floor(width))
        ratios = [decibels(max(signal, floor), noise) for signal, noise in zip(self._signal, self._noise, strict=True)]
        return Worst(min(ratios), self._places[int(np.argmin(ratios))])


class _Recurring:
    """These are the sums for the first token of all samples, for the second and so on, and for the last."""

    def __init__(self) -> None:
        self._sums = np.zeros((3, 1))  # count, signal and noise. The last token comes first.
        self._width = 1

    def add(self, rows: Rows, signal: np.ndarray, noise: np.ndarray, width: int) -> None:
        ordinals, lasts = rows.real.cumsum(1)[rows.real], rows.lengths.cumsum()[rows.lengths > 0] - 1
        size = max(self._sums.shape[1], ordinals.max() + 1)
        self._sums, self._width = np.pad(self._sums, [(0, 0), (0, size - self._sums.shape[1])]), width
        for sums, values in zip(self._sums, (np.ones(len(signal)), signal, noise), strict=True):
            sums += np.bincount(ordinals, values, size)
            sums[0] += values[lasts].sum()

    def worst(self) -> Worst | None:
        common = np.flatnonzero(self._sums[0] >= _FEWEST_RECURRENCES)
        if not len(common):
            return None
        # The floor is high, since the first token's values in a cache are next to 0, and its noise is not.
        lowest, (count, signal, noise) = _LowestSnr(lambda width: max(4 / width, 1 / 2)), self._sums[:, common]
        names = [f"token {ordinal - 1} of each sample" if ordinal else "each last token" for ordinal in common]
        lowest.add(signal / count, noise / count, self._width, names.__getitem__)
        return lowest.result()


class _Channels:
    """These are the sums for each channel, over all positions of all samples."""

    def __init__(self, first: np.ndarray) -> None:
        """Sums of variation are taken around the `first` row, since a huge constant would cost them their digits."""
        self.width, self._first = len(first), first.copy()
        self._rows, self._is_probability = 0, True
        self._signal, self._noise, self._source, self._error = np.zeros((4, self.width))
        self._squares = self._products = 0.0

    def add(self, expected: np.ndarray, error: np.ndarray, signal: np.ndarray) -> None:
        """Take rows of the source, of the error, and of the source without its fills."""
        self._rows += len(expected)
        self._is_probability = self._is_probability and expected.min() >= 0 and expected.max() <= 1
        self._signal += np.einsum("ij,ij->j", signal, signal)
        self._noise += np.einsum("ij,ij->j", error, error)
        moved = expected - self._first
        self._source += moved.sum(0)
        self._error += error.sum(0)
        self._squares += float(np.einsum("ij,ij", moved, moved))
        self._products += float(np.einsum("ij,ij", moved, error))

    def worst(self) -> Worst | None:
        if self._rows < _FEWEST_ROWS or not (lit := self._signal[self._signal > 0]).size:
            return None
        # Most classes have next to no probability, and it means nothing if theirs doubles.
        floor = lit.max() if self._is_probability else min(lit.mean(), np.median(lit) * max(64 / self._rows, 1))
        signal = np.maximum(self._signal, floor)
        channel = int(np.argmax(self._noise / signal))
        return Worst(decibels(signal[channel], self._noise[channel]), f"channel {channel}")

    def variation(self) -> Worst | None:
        """Return how well the output follows the source from row to row. A constant one has 0 dB, whatever its mean.

        This is the error of the slope between the two, less three of its standard errors. So noise alone doesn't
        lower it, though the rows be all but alike.
        """
        freedom = (self._rows - 1) * self.width
        variance = self._squares - np.square(self._source).sum() / self._rows
        if freedom < _FEWEST_ROWS - 1 or variance <= _NEARLY_CONSTANT * self._signal.sum():
            return None
        slope = (self._products - (self._source * self._error).sum() / self._rows) / variance
        noise = self._noise.sum() - np.square(self._error).sum() / self._rows
        doubt = 3 * math.sqrt(max(noise / variance - slope**2, 0) / freedom)
        return Worst(decibels(1, max(abs(slope) - doubt, 0) ** 2), "")
