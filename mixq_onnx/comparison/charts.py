"""The geometry of the report's charts, in the SVG's own units with y pointing down."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mixq_onnx.comparison.report import LayerError

HEIGHT = 100
_MOST_BARS = 256  # More columns share a bar, which keeps a 7B model's page near 1 MB.
_MOST_DECADES = 5


@dataclass(frozen=True)
class LogAxis:
    low: int
    high: int
    """The powers of ten at the bottom and at the top."""

    @classmethod
    def covering(cls, values: Sequence[float] | np.ndarray) -> "LogAxis":
        positive = [float(value) for value in values if value > 0] or [1.0]
        high = math.floor(math.log10(max(positive))) + 1
        return cls(max(math.ceil(math.log10(min(positive))) - 1, high - _MOST_DECADES), high)

    def y(self, value: float) -> float:
        share = (math.log10(value) - self.low) / (self.high - self.low) if value > 0 else 0
        return round(HEIGHT * (1 - max(share, 0)), 1)

    @property
    def ticks(self) -> list[float]:
        """From the top down, evenly spaced."""
        return [10.0**power for power in range(self.high, self.low - 1, -1)]


@dataclass(frozen=True)
class ColumnChart:
    axis: LogAxis
    width: int
    quantized: str
    outliers: str
    """SVG paths: a vertical line per bar, as high as the largest column in it."""


def error_axis(layers: Sequence[LayerError]) -> LogAxis:
    return LogAxis.covering([error for x in layers for error in (x.own_error, x.accumulated_error) if error])


def column_chart(peaks: np.ndarray, outlier_columns: Sequence[int]) -> ColumnChart:
    width = min(len(peaks), _MOST_BARS)
    bar = np.arange(len(peaks)) * width // len(peaks)
    is_outlier = np.isin(np.arange(len(peaks)), outlier_columns)
    heights = np.zeros((2, width))  # Of the quantized columns, and of the outliers.
    np.maximum.at(heights, (is_outlier.astype(int), bar), peaks)
    axis = LogAxis.covering(heights.ravel())

    def path(kind: int, foot: int) -> str:
        return "".join(f"M{x}.5 {foot}V{axis.y(heights[kind, x]):g}" for x in np.unique(bar[is_outlier == kind]))

    # Outliers reach below the axis, so that one behind a taller neighbour still shows.
    return ColumnChart(axis, width, path(0, HEIGHT), path(1, HEIGHT + 6))
