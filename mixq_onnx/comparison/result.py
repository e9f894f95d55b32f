"""What a comparison found."""

from dataclasses import asdict, dataclass
from typing import Any

from mixq_onnx.comparison.metrics import OutputMetrics

REPORT_VERSION = 1


@dataclass(frozen=True)
class Comparison:
    source: str
    quantized: str
    source_bytes: int
    quantized_bytes: int
    backend: str
    samples: int
    thresholds: dict[str, float]
    outputs: dict[str, OutputMetrics]
    failures: tuple[str, ...]

    @property
    def passed(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        """So that `assert compare(...)` is a real check."""
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        """The report that `--json` writes."""
        return {"version": REPORT_VERSION, "passed": self.passed, **asdict(self)}
