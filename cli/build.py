"""`mixq build`."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mixq_onnx.cli import display, options
from mixq_onnx.cli.summary import show_outside, size
from mixq_onnx.support.errors import MixQError

if TYPE_CHECKING:
    from mixq_onnx import Engine, ModelFolder


class Runtime(StrEnum):
    TENSORRT = "tensorrt"
    ONNXRUNTIME = "onnxruntime"


def build(
    model: Annotated[str, typer.Argument(metavar="OUT", help="A file or folder made by `mixq quantize`.")],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="PATH", help="The engine, or the folder for ONNX Runtime.")
    ],
    runtime: Annotated[Runtime, typer.Option(help="What will run the model.")] = Runtime.TENSORRT,
    genai: Annotated[
        bool | None,
        typer.Option(
            help="Give a decoder the form in which ONNX Runtime GenAI generates fastest. Default: if it can have it.",
            show_default=False,
        ),
    ] = None,
    revision: options.Revision = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME:MIN:OPT:MAX",
            help="An input's shapes, as input_ids:1x2:4x128:8x256, or its values if it sets a shape. Repeatable.",
        ),
    ] = None,
    branch: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=true|false", help="Build one branch of an If, as use_cache_branch=true. Repeatable."
        ),
    ] = None,
    arch: Annotated[
        list[int] | None,
        typer.Option(
            metavar="SM",
            help="Build for this compute capability, as 89. Repeatable. "
            "Default: this machine's GPU, or without one the usual GPUs of the runtime.",
        ),
    ] = None,
    tune: Annotated[bool, typer.Option(help="Time the candidate kernels, if this machine has the GPU.")] = True,
    tensorrt_include: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="TensorRT's headers, for the C++ plugin. Default: $MIXQ_TENSORRT_INCLUDE, or the system's.",
        ),
    ] = None,
    json_path: Annotated[str | None, typer.Option("--json", metavar="FILE", help="Write the summary as JSON.")] = None,
) -> None:
    """Build a TensorRT engine, or a folder for ONNX Runtime, in which every MixQ node runs on its kernels."""
    from mixq_onnx.building import build_for
    from mixq_onnx.plugins.tensorrt.builder import Engine
    from mixq_onnx.support.files import write_json

    with display.progress_bars() as progress:
        settings = shape or (), _branches(branch or []), arch or (), tune, tensorrt_include
        built = build_for(runtime, model, revision, output, *settings, progress, [json_path], genai=genai)
    targets = ", ".join(f"sm_{architecture}" for architecture in built.architectures)
    if isinstance(built, Engine):
        _show_engine(built, targets)
    else:
        _show_folder(built, targets)
    show_outside(built.outside)
    if json_path:
        write_json(json_path, built.to_dict())


def _branches(flags: list[str]) -> dict[str, bool]:
    branches = {}
    for flag in flags:
        name, _, value = flag.rpartition("=")
        if not name or value.lower() not in ("true", "false", "1", "0"):
            raise MixQError(f"--branch {flag} is not NAME=true or NAME=false")
        if name in branches:
            raise MixQError(f"--branch names '{name}' twice")
        branches[name] = value.lower() in ("true", "1")
    return branches


def _show_engine(engine: "Engine", targets: str) -> None:
    display.say(f"Wrote {engine.file} ({size(engine.serialized.nbytes)}) with {engine.library}")
    display.say(f"{engine.plugin_layers} plugin layers, with kernels for {targets}")
    if engine.plugin == "python":
        display.say(
            "TensorRT's headers were not found, so the engine uses the Python plugin: call "
            f"mixq_onnx.load_plugins({str(engine.file)!r}) before loading it. "
            "For trtexec and C++ programs, build with --tensorrt-include DIR.",
            "yellow",
        )
    elif engine.plugin_file:
        display.say(f"This TensorRT can't embed the C++ plugin: load {engine.plugin_file} before the engine.", "yellow")
    else:
        display.say("The C++ plugin is inside the engine, so it needs no Python.")
    for note in engine.notes:
        display.say(note, "yellow")


def _show_folder(built: "ModelFolder", targets: str) -> None:
    total = size(sum(file.stat().st_size for file in built.files))
    display.say(f"Wrote {built.folder} ({total}): {', '.join(file.name for file in built.files)}")
    display.say(f"{built.kernel_nodes} MixQ nodes, with kernels for {targets}")
    if built.genai:
        display.say("ONNX Runtime GenAI loads this folder as it is.")
