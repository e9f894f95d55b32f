"""`mixq compare`."""

from typing import Annotated, Literal

import typer

from mixq_onnx.cli import display, options
from mixq_onnx.cli.metrics import show_comparison, show_layers


def compare(
    source: Annotated[str, typer.Argument(metavar="MODEL", help=f"The unmodified model. {options.MODEL_HELP}")],
    quantized: Annotated[str, typer.Argument(metavar="OUT", help="The quantized model.")],
    data: Annotated[
        list[str], typer.Option("--data", metavar="DATA", help=f"{options.DATA_HELP} {options.SEVERAL_KINDS}")
    ],
    variant: options.Variant = None,
    revision: options.Revision = None,
    task: options.Task = None,
    tokenizer: options.Tokenizer = None,
    text_column: options.TextColumn = None,
    label_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="A table's column of true classes, for accuracy.")
    ] = None,
    group_column: Annotated[
        str | None, typer.Option(metavar="NAME", help="Rank the rows that share this column's value, as a query.")
    ] = None,
    samples: options.Samples = None,
    window: options.Window = None,
    longest: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help="Tokens in the long trial of text, or 0. Default: the model's, up to 2,048.",
        ),
    ] = None,
    op_library: options.OpLibrary = None,
    backend: Annotated[
        Literal["ort", "cuda", "trt"],
        typer.Option(help="ort: both on the CPU. cuda: both on the GPU. trt: OUT as a TensorRT engine."),
    ] = "ort",
    logits: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Treat this output as logits. May be repeated.")
    ] = None,
    continuations: Annotated[
        int, typer.Option(min=0, metavar="N", help="For a decoder: how many samples to continue.")
    ] = 3,
    min_cosine: Annotated[float | None, typer.Option(help="Lowest cosine. Default: 0.99, or 0.95 at 4 bits.")] = None,
    min_snr: Annotated[float | None, typer.Option(help="Lowest SNR in dB. Default: 15, or 10 at 4 bits.")] = None,
    max_error: Annotated[float | None, typer.Option(help="Largest absolute error. Default: any.")] = None,
    max_kl: Annotated[
        float | None, typer.Option(help="Highest mean KL of logits, in nats. Default: 0.05, or 0.25 at 4 bits.")
    ] = None,
    min_top1: Annotated[float | None, typer.Option(help="Lowest top-1 agreement, 0 to 1. Default: any.")] = None,
    min_exact: Annotated[
        float | None, typer.Option(help="Lowest share of equal integer outputs. Default: 0.9, or 0.7 at 4 bits.")
    ] = None,
    min_sample_snr: Annotated[
        float | None, typer.Option(help="Lowest SNR of any sample. Default: 6, or 2 at 4 bits.")
    ] = None,
    min_position_snr: Annotated[
        float | None, typer.Option(help="Lowest SNR at any position. Default: 0, or -4 at 4 bits.")
    ] = None,
    min_channel_snr: Annotated[
        float | None, typer.Option(help="Lowest SNR of any channel. Default: 6, or 1.5 at 4 bits.")
    ] = None,
    max_sample_kl: Annotated[
        float | None, typer.Option(help="Highest mean KL of any sample. Default: 0.5, or 2 at 4 bits.")
    ] = None,
    max_position_kl: Annotated[
        float | None, typer.Option(help="Highest KL at any position. Default: 3, or 15 at 4 bits.")
    ] = None,
    min_worst_exact: Annotated[
        float | None, typer.Option(help="Lowest share of equal integers in any part. Default: 0.5, or 0.3 at 4 bits.")
    ] = None,
    max_accuracy_drop: Annotated[
        float | None, typer.Option(help="Largest loss of accuracy: 0.01 is one point. Default: any.")
    ] = None,
    min_rank_agreement: Annotated[
        float | None, typer.Option(help="Lowest share of pairs in the source's order. Default: any.")
    ] = None,
    min_same_order: Annotated[
        float | None, typer.Option(help="Lowest share of groups whose whole order stays. Default: any.")
    ] = None,
    min_neighbour_overlap: Annotated[
        float | None, typer.Option(help="Lowest share of the 10 nearest neighbours that stay. Default: any.")
    ] = None,
    min_same_tokens: Annotated[
        float | None, typer.Option(help="Lowest share of generated tokens before the models part. Default: any.")
    ] = None,
    min_same_detections: Annotated[
        float | None,
        typer.Option(help="Lowest share of objects that both models find. Default: 0.8, or 0.5 at 4 bits."),
    ] = None,
    min_box_iou: Annotated[
        float | None, typer.Option(help="Lowest mean IoU of those objects' boxes. Default: 0.85, or 0.7 at 4 bits.")
    ] = None,
    json_path: Annotated[str | None, typer.Option("--json", metavar="FILE", help="Write the report as JSON.")] = None,
    layers: Annotated[bool, typer.Option("--layers", help="Rank the layers by own and accumulated error.")] = False,
    html_path: Annotated[
        str | None, typer.Option("--html", metavar="FILE", help="Write the report, with layers, as one web page.")
    ] = None,
) -> None:
    """Measure a quantized model against its source. Exits with 1 if it misses a threshold."""
    # Each flag but the reports' paths is the keyword of the same name.
    keywords = options.as_keywords(locals() | {"json_path": None, "html_path": None})
    from mixq_onnx.comparison import api
    from mixq_onnx.sources.pairs import locate_pair
    from mixq_onnx.sources.parts import files_of
    from mixq_onnx.sources.request import Request
    from mixq_onnx.support.files import atomic_write, check_outputs, write_json

    with display.progress_bars() as progress:
        original, changed = locate_pair(source, quantized, Request(variant, revision, task), progress)
        if json_path is not None or html_path is not None:
            check_outputs([json_path, html_path], [*original.files(), *changed.files(), *files_of(data, tokenizer)])
        keywords |= {"source": original, "quantized": changed, "layers": layers or bool(html_path)}
        comparison = api.compare(**keywords, progress=progress)
    if layers:
        show_layers(comparison.layers)
    show_comparison(comparison)
    if json_path:
        write_json(json_path, comparison.to_dict())
    if html_path:
        with atomic_write(html_path) as file:
            file.write(comparison.to_html().encode(errors="replace"))
    if not comparison.passed:
        raise typer.Exit(1)
