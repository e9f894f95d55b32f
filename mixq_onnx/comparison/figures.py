"""Metrics as text, the same in the terminal and on the page."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

from mixq_onnx.comparison.report import Report
from mixq_onnx.comparison.tasks.continuations import Continuation
from mixq_onnx.metrics.outputs import OutputMetrics

_COLUMNS: dict[str, tuple[str, Callable[[OutputMetrics], str]]] = {
    "cosine": ("cosine", lambda m: f"{m.cosine:.6f}"),
    "pooled_cosine": ("pooled cosine", lambda m: f"{m.pooled_cosine:.6f}"),
    "snr_db": ("SNR dB", lambda m: f"{m.snr_db:.1f}"),
    "max_error": ("max error", lambda m: f"{m.max_error:.3g}"),
    "kl": ("KL", lambda m: f"{m.kl:.3g}"),
    "top1": ("top-1", lambda m: f"{m.top1:.1%}"),
    "perplexity": ("perplexity", lambda m: f"{m.source_perplexity:.5g} -> {m.perplexity:.5g}"),
    "exact": ("exact", lambda m: f"{m.exact:.1%}"),
    "accuracy": ("accuracy", lambda m: f"{m.source_accuracy:.2%} -> {m.accuracy:.2%}"),
    "rank_agreement": ("rank agreement", lambda m: f"{m.rank_agreement:.2%}"),
    "same_order": ("same order", lambda m: f"{m.same_order:.1%}"),
    "same_best": ("same best", lambda m: f"{m.same_best:.1%}"),
    "neighbour_overlap": ("neighbours", lambda m: f"{m.neighbour_overlap:.1%}"),
    "same_tokens": ("same tokens", lambda m: f"{m.same_tokens:.1%}"),
    "detections": ("detections", lambda m: f"{m.detections:,}"),
    "same_detections": ("same", lambda m: f"{m.same_detections:.1%}"),
    "box_iou": ("box IoU", lambda m: f"{m.box_iou:.3f}"),
    "problem": ("problem", lambda m: str(m.problem)),
}


_WORST: dict[str, tuple[str, str, Callable[..., OutputMetrics]]] = {
    "sample_snr_db": ("sample SNR", "{:.1f} dB", min),
    "position_snr_db": ("position SNR", "{:.1f} dB", min),
    "channel_snr_db": ("channel SNR", "{:.1f} dB", min),
    "sample_kl": ("sample KL", "{:.3g}", max),
    "position_kl": ("position KL", "{:.3g}", max),
    "worst_exact": ("exact", "{:.1%}", min),
}


def output_table(outputs: Sequence[OutputMetrics]) -> tuple[list[str], list[list[str]]]:
    """Headings and rows, without the columns that apply to no output."""
    fields = [field for field in _COLUMNS if any(getattr(output, field) is not None for output in outputs)]
    rows = [
        [output.name, *("" if getattr(output, field) is None else _COLUMNS[field][1](output) for field in fields)]
        for output in outputs
    ]
    return ["output", *(_COLUMNS[field][0] for field in fields)], rows


def worst_table(outputs: Sequence[OutputMetrics]) -> tuple[list[str], list[list[str]]]:
    """Return headings, and a row for each kind of part that names the worst one in any output."""
    rows = []
    for field, (title, form, worst) in _WORST.items():
        if measured := [output for output in outputs if getattr(output, field) is not None]:
            output = worst(measured, key=attrgetter(field))
            rows.append([title, output.name, output.places.get(field, ""), form.format(getattr(output, field))])
    return ["worst", "output", "where", "value"], rows


def task_tables(comparison: Report) -> Iterator[tuple[str, list[str], list[list[str]]]]:
    """Yield a title, headings and rows for each list of samples on which the models differ."""
    if comparison.flips:
        headings = ["sample", "text", "label", "source", "quantized"]
        used = [name for name in headings if any(getattr(flip, name) for flip in comparison.flips)]
        yield "Samples that changed class", used, [[getattr(x, name) or "" for name in used] for x in comparison.flips]
    if comparison.reordered:
        rows = [
            [x.group, str(x.samples), str(x.swapped_pairs), "changed" if x.best_changed else "the same"]
            for x in comparison.reordered
        ]
        yield "Groups whose order changed", ["group", "samples", "swapped pairs", "best"], rows


def rerouting_text(comparison: Report) -> str | None:
    """Say how many tokens changed experts, if the model has any."""
    if not (mixtures := [each for each in comparison.rerouting if each.tokens]):
        return None
    changed, tokens = sum(each.changed for each in mixtures), sum(each.tokens for each in mixtures)
    worst = max(mixtures, key=lambda each: each.changed / each.tokens)
    return (
        f"Tokens that changed experts: {changed:,} of {tokens:,} ({changed / tokens:.1%}) over all mixtures, "
        f"and at most {worst.changed / worst.tokens:.1%} in one, '{worst.mixture}'"
    )


def parting(continuation: Continuation) -> str:
    if continuation.same_tokens == continuation.tokens:
        return f"the same for all {continuation.tokens} tokens"
    return f"they part after {continuation.same_tokens} of {continuation.tokens} tokens"


def percent(share: float | None) -> str:
    return "" if share is None else f"{share:.2%}"
