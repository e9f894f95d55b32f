"""How well two models agree on an output that isn't float, such as tags, token ids or flags."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from mixq_onnx.metrics.worst import Worst

# One near tie changes a value in any quantized model, so a small group is counted as if it had so many more that agree.
# There are many samples and values to be unlucky in, and only one whole output.
_GRACE_OF_THE_WHOLE, _GRACE_OF_A_PART = 2, 8


class Agreement:
    """This finds the group of values on which the models agree least. Sparse tags mostly agree even if all are lost."""

    def __init__(self) -> None:
        self._source, self._same = Counter[Any](), Counter[Any]()
        self._positions, self._same_positions = Counter[int](), Counter[int]()
        self._worst_sample: Worst | None = None

    def add(self, expected: np.ndarray, actual: np.ndarray, positions: np.ndarray, place: str) -> None:
        """Take one sample's values, flattened, and the position of each."""
        if expected.dtype.hasobject:  # Such as the dictionaries of ZipMap, which can't be counted as they are.
            expected, actual = expected.astype(str), actual.astype(str)
        equal = expected == actual
        source, same = Counter(expected.tolist()), Counter(expected[equal].tolist())
        self._source.update(source)
        self._same.update(same)
        self._positions.update(positions.tolist())
        self._same_positions.update(positions[equal].tolist())
        share = _uncommon_share(source, same, _GRACE_OF_A_PART)
        if self._worst_sample is None or share < self._worst_sample.value:
            self._worst_sample = Worst(share, place)

    def worst(self) -> Worst | None:
        return min(self._groups(), key=lambda group: group.value, default=None)

    def _groups(self) -> Iterator[Worst]:
        if self._worst_sample is None:
            return
        ((usual, _),) = self._source.most_common(1)
        yield Worst(_uncommon_share(self._source, self._same, _GRACE_OF_THE_WHOLE), f"the values other than {usual}")
        yield self._worst_sample
        for kind, counts, same in (
            ("the value", self._source, self._same),
            ("position", self._positions, self._same_positions),
        ):
            for key, count in counts.items():
                yield Worst((same[key] + _GRACE_OF_A_PART) / (count + _GRACE_OF_A_PART), f"{kind} {key}")


def _uncommon_share(source: Counter[Any], same: Counter[Any], grace: int) -> float:
    """Return the share of equal values, apart from those where both models give the source's commonest."""
    ((usual, _),) = source.most_common(1)
    return (same.total() - same[usual] + grace) / (source.total() - same[usual] + grace)
