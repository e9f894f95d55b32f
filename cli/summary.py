"""The summary of a quantized model."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from mixq_onnx.cli import display
from mixq_onnx.cli.metrics import show_metrics
from mixq_onnx.support.wording import counted, first_of

if TYPE_CHECKING:
    from mixq_onnx.graph.gaps import Outside
    from mixq_onnx.result import Quantization

_MOST_WARNINGS, _MOST_OPS = 5, 6
_MOST_CAUSES, _LEAST_SHARE = 3, 0.01


def show_summary(result: "Quantization") -> None:
    for name, graph in (result.graphs or {"": result}).items():
        if len(result.graphs) > 1:
            display.say(name, "bold cyan")
        _show_graph(graph, is_whole=len(result.graphs) <= 1)
    if len(result.graphs) > 1:
        display.say(f"Size of the whole model: {_sizes(result)}", "bold")
    own = {file for graph in result.graphs.values() for file in graph.files}
    if own and (copied := [file for file in result.files if file not in own]):
        folder = result.files[0].parent
        display.say(f"Copied to {folder}: {', '.join(str(file.relative_to(folder)) for file in copied)}")


def _show_graph(result: "Quantization", *, is_whole: bool) -> None:
    from mixq_onnx.passes.attention.report import summary

    display.say(_replaced(result) if result.layers else "No layer was quantized.", "bold")
    if result.tables:
        display.say(f"Stored {counted(len(result.tables), 'embedding table')} in INT8: {first_of(result.tables)}")
    fused = result.fusions
    taken = {"layer": fused.layers, "norm": fused.norms, "activation": fused.activations, "Add": fused.additions}
    if sum(taken.values()) > fused.nodes:
        listed = ", ".join(counted(number, noun) for noun, number in taken.items() if number)
        display.say(f"Fused {listed} into {counted(fused.nodes, 'node')}")
    for line in summary(result.attention):
        display.say(line)
    reasons = defaultdict(list)
    for layer in result.skipped:
        reasons[layer.reason].append(layer.key)
    for reason, keys in reasons.items():
        display.say(f"Skipped {len(keys)}, {reason}: {first_of(keys)}")
    show_outside(result.outside)
    display.say(f"Size: {_sizes(result) if is_whole else size(result.output_bytes)}")
    _show_float(result)
    if result.probes:
        display.say(f"Checked: with float layers, the graph matches the source on {counted(result.probes, 'probe')}")
    for note in result.notes:
        display.say(f"Note: {note}")
    if result.samples:
        display.say("")
        kind = "held-out sample" if result.held_out else "calibration sample"
        display.say(f"Error against the source on {counted(result.samples, kind)}:")
        show_metrics(result.outputs.values())
        display.say("")
    else:
        display.say("The error was not measured, which takes --calib.")
    if written := [*result.files, *filter(None, [result.plan])]:
        display.say(f"Wrote {' and '.join(map(str, written))}")
    for warning in result.speed_warnings:
        display.warn(warning)
    if result.warnings:
        display.warn("POOR ACCURACY. Don't use this model before checking it with `mixq compare`.")
        for warning in result.warnings[:_MOST_WARNINGS]:
            display.warn(warning)
        display.warn("Try --effort high, more --outliers, a --max-kl budget, or samples more like real input.")


def show_outside(groups: "Sequence[Outside]") -> None:
    """Say what the runtime's own kernels do between ours, if anything."""
    if groups:
        display.say(f"Outside our kernels: {counted(sum(sum(x.ops.values()) for x in groups), 'node')}", "yellow")
    for group in groups:
        repeats = math.gcd(len(group.places), *group.ops.values())
        ops = [op if count == repeats else f"{count // repeats} {op}" for op, count in group.ops.items()]
        listed = ", ".join(ops[:_MOST_OPS] + ["..."] * (len(ops) > _MOST_OPS))
        display.say(f"  {f'{repeats} times ' if repeats > 1 else ''}{listed}: at {first_of(group.places)}")
        display.say(f"    Why: {group.reason}. " + (f"Cure: {group.cure}." if group.cure else "No option cures that."))


def _sizes(result: "Quantization") -> str:
    ratio = result.output_bytes / result.source_bytes
    return f"{size(result.source_bytes)} -> {size(result.output_bytes)} ({ratio:.2f} of the source)"


def _show_float(result: "Quantization") -> None:
    causes = result.float_bytes
    total = sum(causes.values())
    display.say(f"Left in float: {size(total)}, {total / result.output_bytes:.0%} of the result")
    for cause, count in list(causes.items())[:_MOST_CAUSES]:
        if count >= _LEAST_SHARE * result.output_bytes:
            display.say(f"  {size(count)}: {cause}")


def _replaced(result: "Quantization") -> str:
    schemes = ", ".join(f"{count} {scheme}" for scheme, count in Counter(x.scheme for x in result.layers).items())
    columns = " to ".join(map(str, sorted({pick(layer.outliers for layer in result.layers) for pick in (min, max)})))
    return (
        f"Replaced {counted(len(result.layers), 'layer')} ({schemes}): "
        f"{columns} outlier columns, {result.bits_per_weight:.2f} bits per weight"
    )


def size(count: int) -> str:
    power = min(max((count.bit_length() - 1) // 10, 1), 3)
    return f"{count / 1024**power:.{2 if power == 3 else 1}f} {'KMG'[power - 1]}iB"
