"""What every suite reports."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

TOKENS = 1, 16, 64, 256, 2048, 8192


@dataclass(frozen=True)
class Row:
    band: str
    m: int
    n: int
    k: int
    us: float
    peer_us: float
    others: dict[str, float] = field(default_factory=dict)
    """Further contenders' microseconds, by name."""
    details: dict[str, int] = field(default_factory=dict)
    """The rest of the shape."""
    findings: dict[str, Any] = field(default_factory=dict)
    """What was found besides the times."""

    @property
    def speed(self) -> float:
        return self.peer_us / self.us

    def to_dict(self) -> dict[str, Any]:
        times = {"us": self.us, "peer_us": self.peer_us, **{f"{name}_us": us for name, us in self.others.items()}}
        shape = {"m": self.m, "n": self.n, "k": self.k, **self.details}
        return {"band": self.band, **shape, **{name: round(us, 2) for name, us in times.items()}, **self.findings}


def least_cosine(actual: np.ndarray, expected: np.ndarray) -> float:
    """Return the least cosine between two answers' tokens. A token that isn't finite counts as -1."""
    a, b = actual.astype(np.float32), expected.astype(np.float32)
    with np.errstate(all="ignore"):
        cosines = np.vecdot(a, b) / np.sqrt(np.vecdot(a, a) * np.vecdot(b, b))
    return float(np.where(np.isfinite(cosines), cosines, -1).min())


def band_of(scheme: str, m: int) -> str:
    return f"{scheme}/{'decode' if m <= 16 else 'batch' if m <= 256 else 'prefill'}"


def speeds_by_band(rows: Iterable[Row]) -> dict[str, tuple[float, float]]:
    """The geometric mean and the slowest row."""
    speeds: dict[str, list[float]] = {}
    for row in rows:
        speeds.setdefault(row.band, []).append(row.speed)
    return {band: (statistics.geometric_mean(found), min(found)) for band, found in speeds.items()}
