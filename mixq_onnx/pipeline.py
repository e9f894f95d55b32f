"""`quantize`: load, find layers, calibrate, plan, pack, rewrite, measure and save."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal, TypeVar

from mixq_onnx.calibration.calibrate import CHECKED_SAMPLES, calibrate, measure
from mixq_onnx.calibration.saved import load_statistics, save_statistics
from mixq_onnx.calibration.statistics import Statistics
from mixq_onnx.data import DataSource, load_feeds
from mixq_onnx.data.load import data_files
from mixq_onnx.errors import MixQError
from mixq_onnx.files import StrPath, check_writable, existing_folder
from mixq_onnx.graph.find import ALREADY_QUANTIZED, find_layers
from mixq_onnx.graph.layer import Layer, Skipped
from mixq_onnx.graph.load import ModelSource, load_model
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.graph.rewrite import rewrite
from mixq_onnx.graph.save import save_model
from mixq_onnx.graph.surgery import pruned
from mixq_onnx.notes import fp16_overflows, notes
from mixq_onnx.packing import pack_layer
from mixq_onnx.planning import make_recipes
from mixq_onnx.progress import Progress, silent
from mixq_onnx.result import Quantization
from mixq_onnx.scratch import Scratch
from mixq_onnx.selection import Patterns, select
from mixq_onnx.tuning.choice import Choice, Outliers
from mixq_onnx.tuning.groups import find_groups
from mixq_onnx.tuning.schemes import DEFAULT_SCHEME
from mixq_onnx.tuning.target import Target

T = TypeVar("T")


def quantize(
    model: ModelSource,
    output: StrPath | None = None,
    *,
    calib: DataSource | None = None,
    tokenizer: StrPath | None = None,
    samples: int | None = None,
    window: int | None = None,
    scheme: str | None = None,
    outliers: Outliers = "auto",
    group_size: int | None = None,
    dynamic_outliers: bool = False,
    dtype: Literal["fp16"] | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    quantize_head: bool = False,
    stats: StrPath | None = None,
    save_stats: StrPath | None = None,
    progress: Progress = silent,
) -> Quantization:
    """Replace a model's linear layers by MixQ nodes. The arguments are the options of `mixq quantize`.

    `model` is a path or a ModelProto, and is never changed. `calib` is a path or any iterable of feeds.
    The result is written to `output` if that is given, and is also at hand as `.model`.
    """
    choice = Choice(DEFAULT_SCHEME if scheme is None else scheme, outliers, group_size, dynamic_outliers)
    choice.check()
    if dtype not in (None, "fp16"):
        raise MixQError(f"--dtype can only be fp16, not {dtype!r}; without it the model keeps its own type")
    if calib is None and stats is None and (choice.op.rows or save_stats):
        raise MixQError("calibration needs samples of real input: pass --calib DATA, or --stats FILE")
    loaded = load_model(model)
    _check_outputs([output, save_stats], [*loaded.files, *data_files(calib, tokenizer), *filter(None, [stats])])
    folder = None if output is None else existing_folder(Path(output))  # it has room, which /tmp may not

    source = pruned(prepare(loaded))
    found = find_layers(source)
    candidates = [layer for layer in found if isinstance(layer, Layer)]
    found = select(found, source.name, include=include, exclude=exclude, quantize_head=quantize_head)
    layers = [layer for layer in found if isinstance(layer, Layer)]
    skipped = [layer for layer in found if isinstance(layer, Skipped)]
    if not layers:
        raise _nothing_to_do(source, skipped)
    target = Target(source, layers, dtype)
    target.holding([choice])

    statistics = {} if stats is None else load_statistics(Path(stats), candidates, source.name)
    if calib is not None:
        feeds = load_feeds(calib, source.inputs, tokenizer=tokenizer, samples=samples, window=window, progress=progress)
        if stats is None:
            # Saved statistics cover every layer, so that they serve any filter later.
            statistics, run = calibrate(source, candidates if save_stats else layers, feeds, folder, progress)
        else:
            _, run = calibrate(source, (), feeds[:CHECKED_SAMPLES], folder, progress)
    if save_stats is not None:
        save_statistics(Path(save_stats), statistics, candidates)
    if dtype:
        _check_range(source, layers, statistics)

    recipes = make_recipes(find_groups(layers), {layer.key: choice for layer in layers}, statistics)
    converted, found_again = target.holding(recipe.choice for recipe in recipes.values())
    packed = (pack_layer(found_again[layer.key], recipes[layer.key]) for layer in layers)
    quantized, replaced = rewrite(converted, _counted(packed, "Quantizing", len(layers), progress), Scratch(folder))
    quantized = replace(quantized, name=f"the quantized form of {source.name}")

    checked = None if calib is None else feeds[:CHECKED_SAMPLES]
    errors = measure(quantized, run, checked, folder, progress) if checked else ()
    files = () if output is None else save_model(quantized, Path(output), progress)
    return Quantization(
        files=files,
        layers=tuple(replaced),
        skipped=tuple(skipped),
        source_bytes=sum(file.stat().st_size for file in loaded.files) or loaded.size,
        output_bytes=sum(file.stat().st_size for file in files) or quantized.size,
        samples=len(checked or ()),
        outputs={metrics.name: metrics for metrics in errors},
        notes=tuple(notes(source, quantized, layers, None if calib is stats is None else statistics, recipes)),
        warnings=choice.traits.poor.failures(errors) if checked else (),
        _model=quantized,
    )


def _check_outputs(outputs: Sequence[StrPath | None], inputs: Sequence[StrPath]) -> None:
    paths = [Path(path) for path in outputs if path is not None]
    for path in paths:
        check_writable(path, inputs)
    if len({path.resolve() for path in paths}) < len(paths):
        raise MixQError(f"{paths[0]}: two outputs have the same path")


def _check_range(source: Model, layers: Sequence[Layer], statistics: Statistics) -> None:
    for key, peak in fp16_overflows(layers, statistics):
        raise MixQError(
            f"{source.name} can't run in fp16: the input of layer '{key}' reaches {peak:.3g}, "
            "and fp16 ends at 65504. Leave out --dtype fp16."
        )


def _nothing_to_do(source: Model, skipped: Sequence[Skipped]) -> MixQError:
    reasons = Counter(layer.reason for layer in skipped)
    listed = "; ".join(f"{reason}: {count}" for reason, count in reasons.items())
    state = "is already quantized, and has no other layer" if ALREADY_QUANTIZED in reasons else "has no layer"
    return MixQError(f"{source.name} {state} to quantize ({listed or 'it has no MatMul or Gemm'})")


def _counted(items: Iterable[T], stage: str, total: int, progress: Progress) -> Iterator[T]:
    progress(stage, 0, total)
    for done, item in enumerate(items, 1):
        yield item
        progress(stage, done, total)
