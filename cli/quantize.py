"""`mixq quantize`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from mixq_onnx.cli import display, options
from mixq_onnx.cli.summary import show_summary
from mixq_onnx.support.errors import BudgetError

Include = Annotated[
    list[str] | None, typer.Option(metavar="RE", help="Only layers whose node or weight name matches. May be repeated.")
]
Exclude = Annotated[
    list[str] | None, typer.Option(metavar="RE", help="No layers whose node or weight name matches. May be repeated.")
]
QuantizeHead = Annotated[
    bool, typer.Option("--quantize-head", help="Quantize an output head of any size, like the other layers.")
]
FloatEmbeddings = Annotated[
    bool, typer.Option("--float-embeddings", help="Keep large embedding tables and a large output head in float.")
]


def quantize(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=f"{options.MODEL_HELP} It is only read.")],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="OUT", help="The .onnx file, or the folder, to write.")
    ],
    variant: options.Variant = None,
    revision: options.Revision = None,
    task: options.Task = None,
    calib: Annotated[
        list[str] | None, typer.Option(metavar="DATA", help=f"Real inputs. {options.DATA_HELP} {options.SEVERAL_KINDS}")
    ] = None,
    tokenizer: options.Tokenizer = None,
    text_column: options.TextColumn = None,
    samples: options.Samples = None,
    window: options.Window = None,
    op_library: options.OpLibrary = None,
    scheme: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="w8a8 (the default), w8a16, fp8, w4a16, w4a8, or none to only fuse attention."
        ),
    ] = None,
    outliers: Annotated[str, typer.Option(metavar="N|auto", help="Input columns per layer that stay float.")] = "auto",
    group_size: Annotated[
        int | None,
        typer.Option(metavar="32|64|128", help="For 4-bit weights. Default: 32, or 128 from 4,096 input columns."),
    ] = None,
    dynamic_outliers: Annotated[
        bool, typer.Option("--dynamic-outliers", help="Also look for outlier columns at run time.")
    ] = False,
    rotate: Annotated[
        bool | None, typer.Option(help="Rotate the other columns before rounding them. Default: where it pays.")
    ] = None,
    effort: Annotated[
        Literal["normal", "high"] | None,
        typer.Option(help="high is slower and more exact: it smooths, and rounds with error compensation."),
    ] = None,
    max_kl: Annotated[
        float | None, typer.Option(metavar="X", help="Pick each layer's scheme, for the least cost within this KL.")
    ] = None,
    min_cosine: Annotated[float | None, typer.Option(metavar="X", help="The same for the outputs' cosine.")] = None,
    plan: Annotated[Path | None, typer.Option(metavar="FILE", help="Quantize as this plan says.")] = None,
    save_plan: Annotated[
        str | None, typer.Option(metavar="FILE", help="Save the plan. Default: OUT.plan.json, under a budget only.")
    ] = None,
    dtype: Annotated[
        Literal["fp16", "bf16", "fp32"] | None,
        typer.Option(help="Convert the rest of an fp32 model. Default: fp16 for a language model, else its own type."),
    ] = None,
    cache: Annotated[
        Literal["float", "int8"] | None, typer.Option(help="How a decoder stores its keys and values. Default: float.")
    ] = None,
    include: Include = None,
    exclude: Exclude = None,
    quantize_head: QuantizeHead = False,
    float_embeddings: FloatEmbeddings = False,
    fuse: Annotated[
        bool, typer.Option(help="Merge layers that read one input, and take in norms, activations and residual Adds.")
    ] = True,
    fuse_attention: Annotated[
        bool, typer.Option("--fuse-attention", help="Replace attention by MixQ nodes. Without --calib, do only that.")
    ] = False,
    attention: Annotated[
        Literal["float", "int8"] | None, typer.Option(help="Fuse attention, and multiply Q and K in this precision.")
    ] = None,
    remove_padding: Annotated[
        bool, typer.Option("--remove-padding", help="Fuse attention, and run an encoder on its real tokens alone.")
    ] = False,
    right_padded: Annotated[
        bool, typer.Option("--right-padded", help="Fuse attention, and trust that padding only follows the tokens.")
    ] = False,
    stats: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Use saved statistics instead of new ones.")
    ] = None,
    save_stats: Annotated[str | None, typer.Option(metavar="FILE", help="Save the statistics for --stats.")] = None,
    max_memory: Annotated[
        int | None,
        typer.Option(metavar="MIB", help="For the layers being rounded at once. Default: 256 for each core."),
    ] = None,
) -> None:
    """Replace a model's linear layers by MixQ nodes, and show the error that this costs."""
    keywords = options.as_keywords(locals())  # Each flag is the keyword of the same name.
    from mixq_onnx import folders

    keywords |= {"scheme": scheme and scheme.lower(), "outliers": int(outliers) if outliers.isdecimal() else outliers}
    try:
        with display.progress_bars() as progress:
            result = folders.quantize(**keywords, progress=progress)
    except BudgetError as error:  # That is a failed check and no bad input.
        display.fail(error)
        raise typer.Exit(1) from error
    show_summary(result)
    if max_kl is not None or min_cosine is not None:
        display.say("The budget is met.", "bold green")
