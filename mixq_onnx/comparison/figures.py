"""Metrics as text, the same in the terminal and on the page."""

from collections.abc import Callable, Sequence

from mixq_onnx.comparison.metrics import OutputMetrics

_COLUMNS: dict[str, tuple[str, Callable[[OutputMetrics], str]]] = {
    "cosine": ("cosine", lambda m: f"{m.cosine:.6f}"),
    "pooled_cosine": ("pooled cosine", lambda m: f"{m.pooled_cosine:.6f}"),
    "snr_db": ("SNR dB", lambda m: f"{m.snr_db:.1f}"),
    "max_error": ("max error", lambda m: f"{m.max_error:.3g}"),
    "kl": ("KL", lambda m: f"{m.kl:.3g}"),
    "top1": ("top-1", lambda m: f"{m.top1:.1%}"),
    "perplexity": ("perplexity", lambda m: f"{m.source_perplexity:.5g} -> {m.perplexity:.5g}"),
    "exact": ("exact", lambda m: f"{m.exact:.1%}"),
    "problem": ("problem", lambda m: str(m.problem)),
}


def output_table(outputs: Sequence[OutputMetrics]) -> tuple[list[str], list[list[str]]]:
    """Headings and rows, without the columns that apply to no output."""
    fields = [field for field in _COLUMNS if any(getattr(output, field) is not None for output in outputs)]
    rows = [
        [output.name, *("" if getattr(output, field) is None else _COLUMNS[field][1](output) for field in fields)]
        for output in outputs
    ]
    return ["output", *(_COLUMNS[field][0] for field in fields)], rows


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.2%}"
