"""`mixq bench`."""

from collections.abc import Sequence
from dataclasses import asdict
from enum import StrEnum
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mixq_onnx.cli import display, options
from mixq_onnx.cli.speed import show_generation, show_models, show_profile, show_speed
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.extras import needing_extra
from mixq_onnx.support.version import WRITTEN_BY

if TYPE_CHECKING:
    from mixq_onnx.data import Feeds
    from mixq_onnx.graph.model import Model
    from mixq_onnx.models.benchmarks.crew import Results
    from mixq_onnx.models.benchmarks.pair import Measurement
    from mixq_onnx.models.benchmarks.report import Row
    from mixq_onnx.sources.locate import Source


class Suite(StrEnum):
    MODEL = "model"
    GENERATION = "generation"
    LINEAR = "linear"
    BLOCK = "block"
    ATTENTION = "attention"
    EXPERTS = "experts"
    HOST = "host"


_PEERS = {
    Suite.LINEAR: "cuBLAS fp16",
    Suite.BLOCK: "torch.compile",
    Suite.ATTENTION: "cuDNN",
    Suite.EXPERTS: "MoE or QMoE",
    Suite.HOST: "torch.mm",
}
_DEFAULT_SAMPLES = 8
_REPORT_VERSION = 1


def bench(
    model: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="The source model. Or alone, a quantized one: time its layers."),
    ] = None,
    quantized: Annotated[
        str | None, typer.Argument(metavar="[OUT]", help="The quantized model: time both whole.")
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME:SHAPE", help="Time made-up inputs, as input_ids:8x128. Repeatable."),
    ] = None,
    data: Annotated[str | None, typer.Option("--data", metavar="DATA", help=options.DATA_HELP)] = None,
    variant: options.Variant = None,
    revision: options.Revision = None,
    task: options.Task = None,
    tokenizer: options.Tokenizer = None,
    text_column: options.TextColumn = None,
    samples: Annotated[
        int | None, typer.Option(min=1, help=f"Time this many samples, evenly spaced. Default: {_DEFAULT_SAMPLES}.")
    ] = None,
    window: options.Window = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Show where the time goes, by op type or by kernel.")
    ] = False,
    torch: Annotated[bool, typer.Option(help="Time a checkpoint under torch.compile too.")] = True,
    suite: Annotated[Suite | None, typer.Option(help="Time a fixed set of models or shapes.")] = None,
    only: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help="Of the linear suite: a scheme, `dynamic` or `small`. Of the model suite: a model such as "
            "`modernbert-base`, or `decoder`. Of the generation suite: a model such as `llama-1b`. "
            "Of the experts suite: a scheme, or a model such as `gpt-oss-20b`. Repeatable.",
        ),
    ] = None,
    layers: Annotated[
        int | None, typer.Option(min=1, help="Of the model suite: cut each architecture down to this many layers.")
    ] = None,
    timeout: Annotated[
        int | None,
        typer.Option(min=1, metavar="SECONDS", help="Of whole models: leave out what takes longer to prepare."),
    ] = None,
    portable: Annotated[
        bool,
        typer.Option("--portable", help="Of layers and attention: on Hopper, time the kernels that other GPUs get."),
    ] = False,
    json_path: Annotated[str | None, typer.Option("--json", metavar="FILE", help="Write the times as JSON.")] = None,
) -> None:
    """Time a quantized model beside its source on this machine's GPU, or our kernels beside their peers."""
    if (model is None) == (suite is None):
        raise MixQError(f"name either a quantized model or a --suite ({', '.join(Suite)}), or two models to time whole")
    if only and suite not in (Suite.LINEAR, Suite.MODEL, Suite.GENERATION, Suite.EXPERTS):
        raise MixQError("--only goes with --suite linear, model, generation or experts")
    if (layers and suite != Suite.MODEL) or (timeout and suite not in (Suite.MODEL, Suite.GENERATION)):
        raise MixQError("--layers and --timeout go with --suite model, and --timeout with generation too")
    if not quantized and (shape or data or (profile and suite != Suite.MODEL)):
        raise MixQError("--shape, --data and --profile go with two models: the source, and then the quantized one")
    if portable and (quantized or suite not in (None, Suite.LINEAR, Suite.ATTENTION)):
        raise MixQError("--portable goes with --suite linear or attention, or with one quantized model")
    if shape and data:
        raise MixQError("give either --shape or --data")
    if not data and (tokenizer or text_column or samples or window):
        raise MixQError("--text-column, --tokenizer, --samples and --window go with --data")
    from mixq_onnx.data.dataset import Columns
    from mixq_onnx.data.load import data_files
    from mixq_onnx.graph.load import load_model
    from mixq_onnx.sources.locate import locate
    from mixq_onnx.sources.pairs import locate_pair
    from mixq_onnx.sources.request import Request
    from mixq_onnx.sources.samples import Samples
    from mixq_onnx.support.files import check_outputs, write_json
    from mixq_onnx.support.progress import silent

    request, sources = Request(variant, revision, task), []
    if model:
        sources = [*locate_pair(model, quantized, request)] if quantized else [locate(model, request)]
    models = [load_model(source.only_graph("timing")) for source in sources]
    check_outputs([json_path], [*(file for each in sources for file in each.files()), *data_files(data, tokenizer)])
    if quantized:
        from mixq_onnx.models.benchmarks.feeds import feed_for

        count, given = samples or _DEFAULT_SAMPLES, data or [feed_for(models[0], shape or ())]
        found = Samples(sources[0], given, Columns.of(text_column or ()), tokenizer, count, window, silent)
        feeds = found.feeds(next(iter(sources[0].graphs)), models[0], silent).spaced(count)
        in_pytorch = sources[0] if torch and sources[0].checkpoint else None
        report = _time_whole(models[0], models[1], feeds, profile, in_pytorch)
    elif suite == Suite.MODEL:
        report = _time_models(only or (), layers, timeout, profile)
    elif suite == Suite.GENERATION:
        report = _time_generation(only or (), timeout)
    else:
        report = _time_suite(suite or Suite.LINEAR, models[0].files[0] if models else None, only or (), portable)
    if json_path:
        write_json(json_path, {"version": _REPORT_VERSION, **WRITTEN_BY, **report})
    if report.get("failures"):
        raise typer.Exit(1)


def _time_whole(
    source: "Model", quantized: "Model", feeds: "Feeds", profile: bool, in_pytorch: "Source | None"
) -> dict[str, Any]:
    """`in_pytorch` is the source once more, if it is a checkpoint that is to be timed under `torch.compile`."""
    from mixq_onnx.execution.cuda import usable_gpu
    from mixq_onnx.models.benchmarks.pair import convert_to_fp16, measure, time_by_op_type

    device, converted = usable_gpu().name, convert_to_fp16(source)
    models = converted or source, quantized
    theirs, ours = (measure(model, feeds) for model in models)
    peers = {"source in fp16" if converted else "source": theirs}
    report = {"source": {**asdict(theirs), "converted_to_fp16": bool(converted)}, "quantized": asdict(ours)}
    if in_pytorch:
        try:
            peers["torch.compile"] = _time_checkpoint(in_pytorch, feeds)
            report["torch_compile"] = asdict(peers["torch.compile"])
        except MixQError as error:  # The other times are still worth having.
            display.warn(f"torch.compile was not timed: {error}")
    show_speed(peers, ours, device)
    if profile:
        profiles = [time_by_op_type(model, feeds) for model in models]
        show_profile(*profiles)
        report["source"]["us_by_op_type"], report["quantized"]["us_by_op_type"] = profiles
    return {"device": device, "samples": len(feeds), **report}


def _time_checkpoint(source: "Source", feeds: "Feeds") -> "Measurement":
    _require_torch_with_cuda()
    with needing_extra("export", f"loading {source.name}"), display.progress_bars() as progress:
        from mixq_onnx.models.benchmarks.torch_peer import measure_checkpoint

        return measure_checkpoint(source, feeds, progress)


def _require_torch_with_cuda() -> None:
    if not (find_spec("torch") and import_module("torch").cuda.is_available()):
        raise MixQError("the peers need PyTorch with CUDA: install mixq-onnx with its `bench` extra")


def _time_models(only: Sequence[str], layers: int | None, timeout: int | None, profile: bool) -> dict[str, Any]:
    from mixq_onnx.models.benchmarks import decoder, model
    from mixq_onnx.plugins.launch.driver import current_gpu

    architectures = model.choose(only, layers)
    device, results = current_gpu().name, model.Results()
    if architectures:
        _require_torch_with_cuda()
        with display.progress_bars() as progress:
            results = model.time_models(architectures, timeout, profile, progress)
        show_models(results, device)
    if decoder.NAME in only:
        with display.progress_bars() as progress, results.noting_failure(decoder.NAME):
            rows = sorted(decoder.rows(progress), key=lambda row: row.band)
            results.rows += rows
            _show(rows, device, "fp16")
    return _report(results, device) | ({"most_layers": layers} if layers else {})


def _time_generation(only: Sequence[str], timeout: int | None) -> dict[str, Any]:
    from mixq_onnx.models.benchmarks.generation import time_generation
    from mixq_onnx.plugins.launch.driver import current_gpu

    device = current_gpu().name
    _require_torch_with_cuda()
    with display.progress_bars() as progress:
        memory = import_module("torch").cuda.get_device_properties(0).total_memory
        results = time_generation(only, timeout, memory, progress)
    show_generation(results.rows, device)
    return _report(results, device)


def _report(results: "Results", device: str) -> dict[str, Any]:
    """Show the failures, and return the results as JSON."""
    for what, cause in results.failures.items():
        display.fail(f"{what}: {cause}")
    return {"device": device, "rows": [row.to_dict() for row in results.rows], "failures": results.failures}


def _time_suite(suite: Suite, model: Path | None, only: Sequence[str], portable: bool) -> dict[str, Any]:
    from mixq_onnx.plugins.launch.driver import current_gpu

    device = current_gpu().name
    if suite != Suite.EXPERTS:
        _require_torch_with_cuda()
    module = import_module(f"mixq_onnx.models.benchmarks.{suite}")
    with display.progress_bars() as progress:
        if suite == Suite.LINEAR:
            layers = module.model_layers(model) if model else module.suite_layers(only)
            rows = list(module.rows(layers, progress, portable))
        elif suite == Suite.ATTENTION:
            rows = list(module.rows(progress, portable))
        elif suite == Suite.EXPERTS:
            rows = list(module.rows(only, progress))
        else:
            rows = list(module.rows(progress))
    rows.sort(key=lambda row: row.band)
    _show(rows, f"{device}, with the portable kernels" if portable else device, _PEERS[suite])
    return {"device": device, "rows": [row.to_dict() for row in rows]} | ({"portable": True} if portable else {})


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
