"""`mixq export`."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from mixq_onnx.cli import display, options
from mixq_onnx.cli.summary import size
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.wording import counted


def export(
    model: Annotated[Path, typer.Argument(metavar="MODEL.onnx", help="A model that `mixq quantize` wrote.")],
    output: options.OutputModel,
    native: Annotated[bool, typer.Option("--native", help="Standard Q/DQ ops, which need no plugin.")] = False,
) -> None:
    """Write a quantized model in standard ops, for trtexec, C++ and inference servers."""
    if not native:
        raise MixQError("name the form to export: --native")
    from mixq_onnx.execution.native_export import export_native

    with display.progress_bars() as progress:
        result = export_native(model, output, progress=progress)
    schemes = ", ".join(f"{count} {scheme}" for scheme, count in Counter(result.schemes).items())
    display.say(f"Exported {counted(len(result.schemes), 'layer')} ({schemes}) as Q/DQ", "bold")
    for note in result.notes:
        display.say(f"Note: {note}")
    total = sum(file.stat().st_size for file in result.files)
    display.say(f"Wrote {' and '.join(map(str, result.files))} ({size(total)})")
