"""`mixq demo`."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from mixq_onnx.cli import display
from mixq_onnx.cli.metrics import show_comparison
from mixq_onnx.cli.speed import show_speed
from mixq_onnx.cli.summary import show_summary
from mixq_onnx.support.errors import MixQError

_MIN_COSINE = 0.999
_BATCH, _LENGTH = 32, 128


def demo(
    keep: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Keep both models in this folder.")] = None,
) -> None:
    """Fetch MiniLM (90 MB), make it fp16, quantize it and compare the two. With a GPU, time them too."""
    import mixq_onnx
    from mixq_onnx.models.catalog import CALIBRATION, EVALUATION, MINILM, write_model

    with tempfile.TemporaryDirectory(prefix="mixq-demo-") as scratch:
        folder = keep or Path(scratch)
        source, quantized = folder / "minilm-fp16.onnx", folder / "minilm-mixq.onnx"
        display.say(f"1. Fetching {MINILM} and converting it to fp16", "bold cyan")
        write_model("minilm", source, dtype="fp16")

        display.say("2. Quantizing", "bold cyan")
        with display.progress_bars() as progress:
            result = mixq_onnx.quantize(source, quantized, calib=CALIBRATION, tokenizer=MINILM, progress=progress)
        show_summary(result)

        display.say("3. Comparing on sentences that calibration did not see", "bold cyan")
        with display.progress_bars() as progress:
            comparison = mixq_onnx.compare(
                source, quantized, EVALUATION, tokenizer=MINILM, min_cosine=_MIN_COSINE, progress=progress
            )
        show_comparison(comparison)
        _show_speed_up(source, quantized)
    if not keep:
        display.say("The models were temporary. `mixq demo --keep FOLDER` keeps them.", "dim")
    if not comparison.passed:
        raise typer.Exit(1)


def _show_speed_up(source: Path, quantized: Path) -> None:
    from mixq_onnx.graph.load import load_model

    try:
        from mixq_onnx.execution.cuda import usable_gpu

        device = usable_gpu().name
    except MixQError as reason:
        display.say(f"Speed was not measured: {reason}", "dim")
        return
    from mixq_onnx.models.benchmarks.feeds import feed_for
    from mixq_onnx.models.benchmarks.pair import measure

    display.say(f"4. Timing both on {_BATCH} sentences of {_LENGTH} tokens", "bold cyan")
    models = load_model(source), load_model(quantized)
    feeds = [feed_for(models[0], [f"input_ids:{_BATCH}x{_LENGTH}"])]
    show_speed({"source": measure(models[0], feeds)}, measure(models[1], feeds), device)
