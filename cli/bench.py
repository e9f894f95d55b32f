"""`mixq bench`."""

from enum import StrEnum
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mixq_onnx.cli import display
from mixq_onnx.errors import MixQError

if TYPE_CHECKING:
    from mixq_onnx.models.benchmarks.report import Row


class Suite(StrEnum):
    LINEAR = "linear"
    BLOCK = "block"
    ATTENTION = "attention"
    HOST = "host"


_PEERS = {Suite.LINEAR: "cuBLAS fp16", Suite.BLOCK: "torch.compile", Suite.ATTENTION: "cuDNN", Suite.HOST: "torch.mm"}


def bench(
    model: Annotated[Path | None, typer.Argument(metavar="[OUT.onnx]", help="Time this model's linear layers.")] = None,
    suite: Annotated[Suite | None, typer.Option(help="Time a fixed set of shapes.")] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Of the linear suite: a scheme, `dynamic` or `small`. Repeatable."),
    ] = None,
    json_path: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write the rows as JSON.")] = None,
) -> None:
    """Time the kernels beside PyTorch's on this machine's GPU, and check their results."""
    if (model is None) == (suite is None):
        raise MixQError(f"name either a quantized model or a --suite ({', '.join(Suite)})")
    if only and suite != Suite.LINEAR:
        raise MixQError("--only goes with --suite linear")
    from mixq_onnx.files import check_writable, write_json
    from mixq_onnx.graph.load import load_model

    sources = load_model(model).files if model else ()
    if json_path:
        check_writable(json_path, sources)
    device, suite = _device(), suite or Suite.LINEAR
    module = import_module(f"mixq_onnx.models.benchmarks.{suite}")
    with display.progress_bars() as progress:
        if suite == Suite.LINEAR:
            rows = list(module.rows(module.model_layers(model) if model else module.suite_layers(only or ()), progress))
        else:
            rows = list(module.rows(progress))
    rows.sort(key=lambda row: row.band)
    _show(rows, device, _PEERS[suite])
    if json_path:
        write_json(json_path, {"device": device, "rows": [row.to_dict() for row in rows]})


def _device() -> str:
    from mixq_onnx.plugins.launch.driver import current_gpu

    name = current_gpu().name
    if not (find_spec("torch") and import_module("torch").cuda.is_available()):
        raise MixQError("the peers need PyTorch with CUDA: install mixq-onnx with its `bench` extra")
    return name


def _show(rows: "list[Row]", device: str, peer: str) -> None:
    from mixq_onnx.models.benchmarks.report import speeds_by_band

    details, others = list(rows[0].details), list(dict.fromkeys(name for row in rows for name in row.others))

    def cells(row: "Row") -> list[object]:
        times = (f"{us:.1f}" if us else "" for us in (*map(row.others.get, others), row.peer_us, row.us))
        return [row.band, row.m, row.n, row.k, *row.details.values(), *times, f"{row.speed:.2f}"]

    display.show_table(["band", "M", "N", "K", *details, *others, peer, "MixQ", "speed"], map(cells, rows))
    display.say(f"Times are microseconds on {device}. Speed is a multiple of {peer}'s.")
    bands = ([band, f"{mean:.2f}", f"{least:.2f}"] for band, (mean, least) in speeds_by_band(rows).items())
    display.show_table(["band", "geometric mean", "slowest row"], bands)
