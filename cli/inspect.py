"""`mixq inspect`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from mixq_onnx.cli import display
from mixq_onnx.cli.quantize import Exclude, Include, QuantizeHead
from mixq_onnx.cli.summary import size


def inspect(
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="A model, quantized or not.")],
    include: Include = None,
    exclude: Exclude = None,
    quantize_head: QuantizeHead = False,
) -> None:
    """List a model's layers: those that are quantized, those that would be, and why the others would be skipped."""
    from mixq_onnx.inspection import inspect_model

    report = inspect_model(model, include=include, exclude=exclude, quantize_head=quantize_head)
    rows = [
        (row.key, row.weight, row.op_type, row.state, *("" if x is None else x for x in (row.n, row.k, row.outliers)))
        for row in report.rows
    ]
    if rows:
        display.show_table(("layer", "weight", "op", "state", "N", "K", "outliers"), rows, text_columns=4)
        display.say("")
    display.say(f"{model}: {size(report.size)}, opset {report.opset}", "bold")
    for state, count in Counter(row.state for row in report.rows).items():
        display.say(f"{count:6} {state}")
    if not rows:
        display.say("It has no MatMul or Gemm.")
