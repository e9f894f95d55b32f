"""`python -m mixq_onnx.models`: example models, their data, and the accuracy benchmark."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from mixq_onnx.cli import display, options
from mixq_onnx.models.catalog import NAMES
from mixq_onnx.support.files import output_file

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
    output: options.OutputModel,
    dtype: Literal["fp32", "fp16"] = "fp32",
    exporter: Annotated[Literal["dynamo", "torchscript"], typer.Option(help="PyTorch's exporter.")] = "dynamo",
    tiny: Annotated[bool, typer.Option("--tiny", help="Two blocks of random weights, with no download.")] = False,
) -> None:
    """Write an example model as ONNX. All but minilm need the `export` extra."""
    from mixq_onnx.models.catalog import write_model

    path = output_file(output, [Path(f"{name}.onnx")])
    with display.progress_bars() as progress:
        progress(f"Exporting {name}", 0, 1)
        write_model(name, path, dtype=dtype, exporter=exporter, tiny=tiny)
    display.say(f"Wrote {path}")


@app.command()
def samples(
    name: Literal["vit", "whisper"],
    files: Annotated[list[Path], typer.Argument(help="Images, or WAV files of English speech.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FOLDER")],
) -> None:
    """Turn images or speech into a folder of .npz feeds. Needs the `export` extra."""
    from mixq_onnx.models.catalog import write_samples

    with display.progress_bars() as progress:
        write_samples(name, files, output, progress)
    display.say(f"Wrote {len(files)} samples to {output}")


@app.command()
def accuracy(
    calib: Annotated[Path, typer.Option(metavar="TEXT", help="Text to calibrate on.")],
    data: Annotated[Path, typer.Option(metavar="TEXT", help="Other text to evaluate on.")],
    folder: Annotated[Path, typer.Option(help="Where the exported models are kept.")] = Path("build/models"),
    model: Annotated[list[str] | None, typer.Option(help="One of the table's. Repeatable. Default: all.")] = None,
    speech: Annotated[
        tuple[Path, Path] | None,
        typer.Option(metavar="DIR DIR", help="WAV files to calibrate Whisper on, and others to evaluate it on."),
    ] = None,
    rows: Annotated[str, typer.Option(metavar="RE", help="Only the rows and settings that match.")] = "",
) -> None:
    """Print the accuracy table as Markdown: our schemes beside ONNX Runtime's quantizers. Needs the `export` extra."""
    from mixq_onnx.models.accuracy import MODELS, SPEECH, Score, best, measure

    def cell(score: Score) -> str:
        return f"{'not finite' if score.error is None else format(score.error, '.3g')} ({score.bits:.1f} bits)"

    names, scores = model or [name for name in MODELS if speech or name != SPEECH], []
    with display.progress_bars() as progress:
        for name in names:
            seen, unseen = speech if speech and name == SPEECH else (calib, data)
            for score in measure(name, folder, seen, unseen, rows, progress):
                display.err.print(f"{name}: {score.row} {score.setting}: {cell(score)}")
                scores.append(score)
    display.say(f"| | {' | '.join(names)} |")
    display.say("|---" * (1 + len(names)) + "|")
    for row, by_model in best(scores).items():
        cells = (cell(by_model[name]) if name in by_model else "" for name in names)
        display.say(f"| {row} | {' | '.join(cells)} |")


@app.command()
def llama_shaped(
    folder: Annotated[Path, typer.Argument(help="Gets model.onnx, and random samples in calib/ and eval/.")],
    blocks: Annotated[int, typer.Option(min=1, help="32 give 12.6 GiB, and 12 give 5.0 GiB.")] = 32,
    samples: Annotated[int, typer.Option(min=1, help="Samples of 256 tokens in each folder.")] = 8,
) -> None:
    """Write an fp16 model of Llama-2-7B's shape with random weights, for measuring time and memory."""
    from mixq_onnx.models.llama import Llama
    from mixq_onnx.models.llama_shaped import generate

    with display.progress_bars() as progress:
        path = generate(folder, Llama(layers=blocks), samples, progress=progress)
    display.say(f"Wrote {path}")
