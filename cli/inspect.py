"""`mixq inspect`."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Annotated

import typer

from mixq_onnx.cli import display, options
from mixq_onnx.cli.quantize import Exclude, FloatEmbeddings, Include, QuantizeHead
from mixq_onnx.cli.summary import show_outside, size
from mixq_onnx.support.wording import counted, first_of

if TYPE_CHECKING:
    from mixq_onnx.inspection import Inspection

# Each column's title and field. One that is empty throughout is left out, as names take much room.
_TEXTS = {"layer": "key", "weight": "weight", "op": "op_type", "state": "state"}
_NUMBERS = {"N": "n", "K": "k", "outliers": "outliers"}


def inspect(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=f"A model, quantized or not. {options.MODEL_HELP}")],
    variant: options.Variant = None,
    revision: options.Revision = None,
    task: options.Task = None,
    include: Include = None,
    exclude: Exclude = None,
    quantize_head: QuantizeHead = False,
    float_embeddings: FloatEmbeddings = False,
) -> None:
    """List a model's layers: those that are quantized, those that would be, and why the others would be skipped.

    It also says why a norm, an activation or an Add beside them is not fused, and what stays outside our kernels.
    """
    from mixq_onnx.folders import filters_for
    from mixq_onnx.inspection import inspect_model
    from mixq_onnx.sources.locate import locate
    from mixq_onnx.sources.request import Request

    with display.progress_bars() as progress:
        source = locate(model, Request(variant, revision, task), progress)
    for name, graph in source.graphs.items():
        filters = filters_for(source, name, include, exclude)
        _show(
            inspect_model(graph, quantize_head=quantize_head, float_embeddings=float_embeddings, **filters),
            f"{model}, {name}" if source.is_folder else model,
        )
    if source.made_from or len(source.graphs) > 1:
        made = ". The sizes above are those of the graphs that were made from it" if source.made_from else ""
        display.say(f"{model} is stored in {size(source.stored_bytes())}{made}.", "bold")


def _show(report: "Inspection", model: str) -> None:
    if rows := report.rows:
        cells = [{title: getattr(row, field) for title, field in (_TEXTS | _NUMBERS).items()} for row in rows]
        titles = [title for title in cells[0] if any(row[title] not in ("", None) for row in cells)]
        table = [["" if row[title] is None else row[title] for title in titles] for row in cells]
        display.show_table(titles, table, text_columns=len(_TEXTS.keys() & titles))
        display.say("")
    display.say(f"{model}: {size(report.size)}, opset {report.opset}", "bold")
    for state, count in Counter(row.state for row in report.rows).items():
        display.say(f"{count:6} {state}")
    unfused = defaultdict(list)
    for match in report.unfused():
        unfused[match.kind, match.reason].append(match.key)
    for (kind, reason), keys in unfused.items():
        display.say(f"Not fused: {counted(len(keys), kind)} ({reason}): {first_of(keys)}")
    show_outside(report.outside())
    if not rows:
        display.say("It has no MatMul or Gemm.")
