"""`quantize`: load, find layers, calibrate, plan, pack, rewrite, check, measure and save."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal

from mixq_onnx.attention_alone import fuse_alone
from mixq_onnx.data import DataSource, Feeds, load_feeds
from mixq_onnx.data.load import data_files
from mixq_onnx.graph.annotations import mended
from mixq_onnx.graph.defaults import requiring
from mixq_onnx.graph.load import ModelSource, load_model
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.graph.save import save_model
from mixq_onnx.passes.attention.options import AttentionOptions
from mixq_onnx.passes.attention.report import still_there
from mixq_onnx.passes.fusion.counts import Fusions
from mixq_onnx.passes.linear.find import ALREADY_QUANTIZED, find_layers
from mixq_onnx.passes.linear.layer import Layer, Skipped
from mixq_onnx.passes.order import fuse_attention as attention_pass
from mixq_onnx.passes.order import normalized
from mixq_onnx.quantization.base_model import Target
from mixq_onnx.quantization.budget import hold_out
from mixq_onnx.quantization.calibration.calibrate import CHECKED_SAMPLES, Check, calibrate
from mixq_onnx.quantization.calibration.saved import load_statistics, save_statistics
from mixq_onnx.quantization.calibration.statistics import Statistics
from mixq_onnx.quantization.notes import fp16_overflows, notes, warnings
from mixq_onnx.quantization.planning.choice import Outliers
from mixq_onnx.quantization.planning.groups import find_groups
from mixq_onnx.quantization.planning.plan import load_plan, write_plan
from mixq_onnx.quantization.planning.request import Request, check_data
from mixq_onnx.quantization.planning.selection import Patterns, by_layer, select
from mixq_onnx.quantization.quantizer import Job
from mixq_onnx.quantization.search import meet_budget
from mixq_onnx.result import Quantization
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import StrPath, check_outputs, existing_folder, output_file
from mixq_onnx.support.progress import Progress, silent
from mixq_onnx.verification.rewrites import Rewrites
from mixq_onnx.verification.verifier import Verifier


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
    rotate: bool | None = None,
    effort: str | None = None,
    max_kl: float | None = None,
    min_cosine: float | None = None,
    plan: StrPath | None = None,
    save_plan: StrPath | None = None,
    dtype: Literal["fp16"] | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    quantize_head: bool = False,
    fuse: bool = True,
    fuse_attention: bool = False,
    attention: Literal["float", "int8"] | None = None,
    remove_padding: bool = False,
    right_padded: bool = False,
    stats: StrPath | None = None,
    save_stats: StrPath | None = None,
    progress: Progress = silent,
) -> Quantization:
    """Replace a model's linear layers by MixQ nodes. The arguments are the options of `mixq quantize`.

    `model` is a path or a ModelProto, and is never changed. `calib` is a path or any iterable of feeds.
    The result is written to `output` if that is given, and is also at hand as `.model`.
    A budget that can't be met raises `BudgetError`.
    """
    attending = AttentionOptions(fuse_attention, attention, remove_padding, right_padded)
    alone = attending.stands_alone(
        scheme,
        has_samples=calib is not None,
        quantizing={"outliers": outliers != "auto", "group_size": group_size, "dynamic_outliers": dynamic_outliers}
        | {"effort": effort, "max_kl": max_kl, "min_cosine": min_cosine, "plan": plan, "save_plan": save_plan}
        | {"include": include, "exclude": exclude, "quantize_head": quantize_head}
        | {"stats": stats, "save_stats": save_stats, "rotate": rotate},
    )
    request = Request(
        None if alone else scheme, outliers, group_size, dynamic_outliers, effort, max_kl, min_cosine, rotate
    )
    budget = request.budget
    if plan is not None:
        request.refuse_beside_plan(include=include, exclude=exclude, quantize_head=quantize_head)
    if dtype not in (None, "fp16"):
        raise MixQError(f"--dtype can only be fp16, not {dtype!r}; without it the model keeps its own type")
    if save_stats is not None and calib is stats is None:
        raise MixQError("--save-stats needs samples of real input: pass --calib DATA")
    if calib is None and any(option is not None for option in (tokenizer, samples, window)):
        raise MixQError("--tokenizer, --samples and --window say how to read the samples: pass --calib DATA too")
    loaded = load_model(model)
    inputs = [*loaded.files, *data_files(calib, tokenizer), *filter(None, [stats, plan])]
    output = None if output is None else output_file(output, loaded.files)
    check_outputs([output, save_stats, save_plan], inputs)
    if budget and save_plan is None and output is not None:
        check_outputs([output, save_stats, save_plan := output.with_suffix(".plan.json")], inputs)
    folder = None if output is None else existing_folder(output)  # it has room, which /tmp may not

    source = mended(normalized(prepare(loaded)))
    feeds = Feeds((), ())
    if calib is not None:
        read = partial(load_feeds, tokenizer=tokenizer, samples=samples, window=window, progress=progress)
        feeds = read(calib, source.inputs, defaults=source.defaults)
        source = requiring(source, feeds.names)
    found = find_layers(source)
    candidates = [layer for layer in found if isinstance(layer, Layer)]
    rewrites = Rewrites(fuse, attending, Verifier(loaded, source, feeds, right_padded=right_padded), progress)
    if alone or (attending and not candidates):
        return fuse_alone(source, output, replace(rewrites, fused=False), dtype, feeds, folder, progress)
    if plan is None:
        found = select(found, source.name, include=include, exclude=exclude, quantize_head=quantize_head)
        asked = request.plan_for([layer.key for layer in found if isinstance(layer, Layer)])
    else:
        asked = load_plan(Path(plan), candidates, source.name)
        found = asked.select(found)
    layers = [layer for layer in found if isinstance(layer, Layer)]
    skipped = by_layer((layer for layer in found if isinstance(layer, Skipped)), source)
    if not layers:
        raise _nothing_to_do(source, skipped)
    check_data(asked, budget, has_samples=calib is not None, has_statistics=stats is not None)
    target = Target(source, layers, dtype)
    target.holding(asked.choices.values())  # a failed conversion shows before the long work
    if remove_padding:
        attention_pass(source, attending)  # It raises before the long work if the option can't apply.

    statistics = None if stats is None else load_statistics(Path(stats), candidates, source.name)
    check = None
    if calib is not None:
        if asked.hold_out:
            feeds, held_out = hold_out(feeds)
            check = Check.of(source, held_out, folder, progress)
            if budget:
                budget.check_applies(check.itself(source), source.name)
        if statistics is None:
            # Saved statistics cover every layer, so that they serve any filter later.
            watched, sample_rows = candidates if save_stats else layers, bool(budget) or asked.high_effort
            statistics, seen = calibrate(source, watched, feeds, folder, progress, sample_rows=sample_rows)
            check = check or seen
        check = check or Check.of(source, feeds[:CHECKED_SAMPLES], folder, progress)
    if save_stats is not None:
        save_statistics(Path(save_stats), statistics or {}, candidates)
    if dtype and statistics:
        _check_range(source, layers, statistics)

    job = Job(source, target, find_groups(layers), statistics, feeds, asked.high_effort, folder, progress, rewrites)
    if budget and check:
        built, errors = meet_budget(job, budget, request.allowed, list(asked.choices), check.measure)
    else:
        built = job.build(asked.choices)
        errors = check.measure(built.model) if check else ()
    files = () if output is None else save_model(built.model, output, progress)
    if save_plan is not None:
        write_plan(Path(save_plan), asked, built.recipes, candidates)
    return Quantization(
        files=files,
        plan=None if save_plan is None else Path(save_plan),
        layers=built.layers,
        skipped=still_there(skipped, built.model) if attending else tuple(skipped),
        fusions=Fusions.of(built.model),
        attention=built.attention,
        probes=built.probes,
        source_bytes=sum(file.stat().st_size for file in loaded.files) or loaded.size,
        output_bytes=sum(file.stat().st_size for file in files) or built.model.size,
        samples=len(check.feeds) if check else 0,
        held_out=bool(check) and asked.hold_out,
        outputs={metrics.name: metrics for metrics in errors},
        notes=(*notes(source, built.model, layers, statistics, built.recipes), *built.notes),
        warnings=warnings(errors, built.recipes) if check and not budget else (),
        _model=built.model,
    )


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
