"""`mixq build`."""

from pathlib import Path
from typing import Annotated

import typer

from mixq_onnx.cli import display
from mixq_onnx.cli.summary import size
from mixq_onnx.errors import MixQError


def build(
    model: Annotated[Path, typer.Argument(metavar="OUT.onnx", help="A model made by `mixq quantize`.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="OUT.engine")],
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME:MIN:OPT:MAX", help="An input's shapes, as input_ids:1x2:4x128:8x256. Repeatable."),
    ] = None,
    arch: Annotated[
        list[int] | None,
        typer.Option(
            metavar="SM",
            help="Compile the kernels for this compute capability, as 89. Repeatable. "
            "Default: this machine's GPU, or without one 80, 89 and 120.",
        ),
    ] = None,
    tune: Annotated[bool, typer.Option(help="Time the candidate kernels, if this machine has the GPU.")] = True,
    json_path: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write the summary as JSON.")] = None,
) -> None:
    """Build a TensorRT engine in which every MixQ node is a plugin layer."""
    from mixq_onnx.files import check_writable, write_json
    from mixq_onnx.graph.load import load_model
    from mixq_onnx.plugins.tensorrt import builder

    if json_path:
        check_writable(json_path, load_model(model).files)
        if json_path.resolve() == output.resolve():
            raise MixQError(f"{json_path}: --json and --output name the same file")
    with display.progress_bars() as progress:
        engine = builder.build(
            model, output, shapes=shape or (), architectures=arch or (), tune=tune, progress=progress
        )
    targets = ", ".join(f"sm_{architecture}" for architecture in engine.architectures)
    display.say(f"Wrote {output} ({size(engine.serialized.nbytes)}) with {engine.library}")
    display.say(f"{engine.plugin_layers} plugin layers, with kernels for {targets}")
    if json_path:
        write_json(json_path, engine.to_dict())
