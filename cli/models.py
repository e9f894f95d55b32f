"""`python -m mixq_onnx.models`: example models, their data, and the accuracy benchmark."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from mixq_onnx.cli import display
from mixq_onnx.models.catalog import NAMES

app = typer.Typer(
    help="Example models, their data, and the accuracy benchmark.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.command()
def export(
    name: Annotated[str, typer.Argument(help=f"One of {', '.join(NAMES)}.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.onnx")],
    dtype: Literal["fp32", "fp16"] = "fp32",
    exporter: Annotated[Literal["dynamo", "torchscript"], typer.Option(help="PyTorch's exporter.")] = "dynamo",
    tiny: Annotated[bool, typer.Option("--tiny", help="Two blocks of random weights, with no download.")] = False,
) -> None:
    """Write an example model as ONNX. All but minilm need the `export` extra."""
    from mixq_onnx.models.catalog import write_model

    with display.progress_bars() as progress:
        progress(f"Exporting {name}", 0, 1)
        write_model(name, output, dtype=dtype, exporter=exporter, tiny=tiny)
    display.say(f"Wrote {output}")


@app.command()
def samples(
    name: Literal["vit", "whisper"],
    files: Annotated[list[Path], typer.Argument(help="Images, or 16 kHz mono WAV files of English speech.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER")],
) -> None:
    """Turn images or speech into a folder of .npz feeds. Needs the `export` extra."""
    from mixq_onnx.models.catalog import write_samples

    with display.progress_bars() as progress:
        write_samples(name, files, output, progress)
    display.say(f"Wrote {len(files)} samples to {output}")
