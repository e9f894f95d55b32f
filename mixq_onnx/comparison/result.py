"""What `mixq_onnx.compare` returns."""

from dataclasses import dataclass

from mixq_onnx.comparison.report import Report


@dataclass(frozen=True, kw_only=True)
class Comparison(Report):
    """This is a report that can also write itself as a web page."""

    def to_html(self) -> str:
        """Return the page that `--html` writes."""
        from mixq_onnx.comparison.page import render  # Jinja loads only when it is used.

        return render(self)
