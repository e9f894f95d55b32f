"""Options that mean the same in every command that has them."""

from collections.abc import Mapping
from typing import Annotated, Any

import typer

DATA_HELP = (
    "Text, a table (CSV, TSV, Parquet, JSON), a folder of pictures, WAV, .npz or .npy files, one such file, "
    "or Polygraphy's JSON or script."
)
SEVERAL_KINDS = "Repeat it to give a vision-language model both text and pictures."
MODEL_HELP = "An .onnx file, a folder, or a name on the Hugging Face Hub."

# An output is a str, because a Path would drop the slash that makes "new/" a folder.
OutputModel = Annotated[
    str, typer.Option("--output", "-o", metavar="OUT.onnx", help="The model to write, or FOLDER/ to keep its name.")
]
Tokenizer = Annotated[
    str | None,
    typer.Option(metavar="NAME_OR_PATH", help="For text: a hub name, a folder or a file. Default: the model's own."),
]
TextColumn = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="A table's column of text. Given twice, it makes pairs.")
]
Variant = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Which of a folder's models to take, as fp16. Default: the float one."),
]
Revision = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="For a name on the hub: a branch, a tag or a commit. Default: main."),
]
Task = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Export the checkpoint for this task, as feature-extraction. Default: the one that its files show.",
    ),
]
OpLibrary = Annotated[
    list[str] | None, typer.Option(metavar="FILE", help="An ONNX Runtime library of your own ops. May be repeated.")
]
Samples = Annotated[
    int | None,
    typer.Option(min=1, help="Use this many samples, evenly spaced. Default: all, or about 4,096 tokens of text."),
]
Window = Annotated[
    int | None,
    typer.Option(min=1, help="For text: cut windows of this many tokens. Default: each line is a sample."),
]


def as_keywords(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a command's arguments without the flags that were left out, for which the library has its own defaults.

    Pass the command's `locals()`. Typer's `Context.params` holds raw values, which differ between its releases.
    """
    return {name: value for name, value in arguments.items() if value is not None}
