"""The `mixq` command. Command modules import the library inside their function, so that `--help` is instant."""

import io
import logging
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from mixq_onnx.cli import bench, build, compare, demo, display, export, generate, inspect, quantize
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.version import VERSION

BAD_INPUT = 2
INTERNAL_ERROR = 3

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(quantize.quantize)
app.command()(compare.compare)
app.command()(build.build)
app.command()(generate.generate)
app.command()(bench.bench)
app.command()(inspect.inspect)
app.command()(export.export)
app.command()(demo.demo)


def _show_version(asked: bool) -> None:
    if asked:
        display.say(f"mixq-onnx {VERSION}")
        raise typer.Exit


@app.callback()
def _mixq(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Mixed-precision quantization of ONNX transformers, with GPU kernels for ONNX Runtime and TensorRT."""


def run(command: typer.Typer, name: str, arguments: Sequence[str] | None = None) -> NoReturn:
    """Run a command line and exit. 1 is kept for a failed check, so that no crash can pass for one."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A sample's text may have characters that a pipe's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    log, handler = logging.getLogger("mixq_onnx"), display.WarningHandler(logging.WARNING)
    log.addHandler(handler)
    try:
        command(arguments, prog_name=name)
    except (MixQError, OSError) as error:
        display.fail(error)
        sys.exit(BAD_INPUT)
    except MemoryError as error:
        display.fail(f"out of memory. {error}")
        sys.exit(BAD_INPUT)
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(INTERNAL_ERROR)
    finally:
        log.removeHandler(handler)
    sys.exit(0)


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    run(app, "mixq", arguments)
