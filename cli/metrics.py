"""Showing the error of each output, and the verdict."""

from collections.abc import Iterable
from itertools import groupby
from typing import TYPE_CHECKING

from mixq_onnx.cli import display
from mixq_onnx.support.wording import counted, flag

if TYPE_CHECKING:
    from mixq_onnx.comparison.report import LayerError, Report
    from mixq_onnx.metrics.outputs import OutputMetrics

_MOST_ROWS = 10  # A decoder with a cache has two outputs per block.
_LONGEST_TEXT = 70


def show_metrics(outputs: Iterable["OutputMetrics"]) -> None:
    from mixq_onnx.comparison.figures import output_table

    outputs = list(outputs)
    # Each graph's first output is shown, so that a decoder's cache doesn't crowd out a vision graph.
    first = [next(own) for _, own in groupby(outputs, lambda output: output.name.rpartition(": ")[0])]
    rest = [output for output in outputs if output not in first]
    if len(outputs) > _MOST_ROWS:
        rest.sort(key=lambda output: (not output.problem, output.kl is None, output.snr_db or 0))
    display.show_table(*output_table((first + rest)[:_MOST_ROWS]))
    if len(outputs) > _MOST_ROWS:
        display.say(f"and {len(outputs) - _MOST_ROWS} more outputs with less error", "dim")


def show_layers(layers: tuple["LayerError", ...]) -> None:
    from mixq_onnx.comparison.figures import percent
    from mixq_onnx.comparison.report import ranked

    if not layers:
        display.warn("the second model has no MixQ linear layers, so there are none to rank")
    for error in ("own", "accumulated"):
        if worst := ranked(layers, f"{error}_error")[:_MOST_ROWS]:
            display.say(f"The {len(worst)} of {len(layers)} layers with the most {error} error", "bold")
            rows = [
                (x.name, x.weight, x.scheme, len(x.outlier_columns), percent(x.own_error), percent(x.accumulated_error))
                for x in worst
            ]
            display.show_table(["layer", "weight", "scheme", "outliers", "own", "accumulated"], rows, text_columns=3)
            display.say("")
    for problem in dict.fromkeys(layer.problem for layer in layers if layer.problem):
        first, *others = (layer.name for layer in layers if layer.problem == problem)
        display.say(f"Not measured, {problem}: {first}{f' and {len(others)} more' if others else ''}", "yellow")


def _show_differences(comparison: "Report") -> None:
    from mixq_onnx.comparison.figures import parting, task_tables

    for title, headings, rows in task_tables(comparison):
        display.say(f"{title}: {len(rows):,}", "bold")
        shown = [
            [_shortened(cell, keep_end=name == "sample") for name, cell in zip(headings, row, strict=True)]
            for row in rows[:_MOST_ROWS]
        ]
        display.show_table(headings, shown, text_columns=len(headings))
        if len(rows) > _MOST_ROWS:
            display.say("--json and --html list the others.", "dim")
        display.say("")
    for each in comparison.continuations:
        display.say(f"{each.sample}: {parting(each)}", "bold")
        if each.prompt:
            display.say(f"  prompt:    {_shortened(each.prompt, keep_end=True)}", "dim")
        if each.same_tokens == each.tokens:
            display.say(f"  both:      {each.shared}")
        else:
            for title, rest in (("source:   ", each.source), ("quantized:", each.quantized)):
                display.out.print(display.plain(f"  {title} {each.shared}") + display.plain(f"|{rest}", "yellow"))
        display.say("")


def _shortened(text: str, *, keep_end: bool) -> str:
    if len(text) <= _LONGEST_TEXT:
        return text
    return f"...{text[-_LONGEST_TEXT:]}" if keep_end else f"{text[:_LONGEST_TEXT]}..."


def show_comparison(comparison: "Report") -> None:
    from mixq_onnx.comparison.figures import rerouting_text, worst_table

    _show_differences(comparison)
    show_metrics(comparison.outputs.values())
    display.say("")
    headings, rows = worst_table(list(comparison.outputs.values()))
    if rows:
        display.show_table(headings, rows, text_columns=3)
        display.say("")
    if rerouted := rerouting_text(comparison):
        display.say(rerouted)
    if tried := [trial.name for trial in comparison.trials if not trial.skipped]:
        display.say(f"Also tried: {'; '.join(tried)}", "dim")
    for trial in comparison.trials:
        if trial.skipped:
            display.say(f"Not tried: {trial.name}. {trial.skipped}", "yellow")
    for failure in comparison.failures:
        display.say(failure, "red")
    if limits := [f"{flag(name)} {limit:g}" for name, limit in comparison.thresholds.items()]:
        display.say(f"Thresholds: {' '.join(limits)}", "dim")
    verdict, style = ("PASSED", "bold green") if comparison.passed else ("FAILED", "bold red")
    display.say(f"{verdict} on {counted(comparison.samples, 'sample')}, backend {comparison.backend}", style)
