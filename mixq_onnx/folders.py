"""`quantize` for a model as users have it: each of its graphs goes through the pipeline, and into a whole folder."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from onnx import TensorProto

from mixq_onnx import pipeline
from mixq_onnx.data.companions import GENAI_CONFIG
from mixq_onnx.data.dataset import Columns
from mixq_onnx.data.roles import has_cache
from mixq_onnx.execution.cpu import using_op_libraries
from mixq_onnx.graph.load import ModelSource, load_model
from mixq_onnx.graph.local_paths import remove_local_paths
from mixq_onnx.graph.widen import uses_type
from mixq_onnx.inspection import TO_BE_QUANTIZED, inspect_model
from mixq_onnx.passes.attention.report import require_fused
from mixq_onnx.passes.generation.convert import is_decoder
from mixq_onnx.quantization.options import Options
from mixq_onnx.quantization.planned_layers import no_layer_error
from mixq_onnx.quantization.planning.selection import Patterns
from mixq_onnx.result import Quantization
from mixq_onnx.sources.genai import named_graphs
from mixq_onnx.sources.locate import Source, locate
from mixq_onnx.sources.parts import files_of
from mixq_onnx.sources.request import Request
from mixq_onnx.sources.samples import Samples
from mixq_onnx.storage.folder import graph_in_folder, writing_folder
from mixq_onnx.storage.origins import origin_of
from mixq_onnx.storage.ownership import Contents, plan_name
from mixq_onnx.support.choices import announce
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import StrPath, check_outputs
from mixq_onnx.support.keywords import taking_fields_of
from mixq_onnx.support.progress import Progress, silent, titled
from mixq_onnx.support.wording import flag, listed

_OF_ONE_GRAPH = ("plan", "save_plan", "stats", "save_stats")
_NO_SAMPLES = "No sample is for this graph, so only its weights were rounded, and its error is unknown. {}"


@dataclass(frozen=True)
class Arguments(Options):
    """The arguments of `quantize`: the options of each graph, and where the model and the samples come from."""

    model: ModelSource
    output: StrPath | None = None
    _: KW_ONLY
    variant: str | None = None
    revision: str | None = None
    task: str | None = None
    tokenizer: StrPath | None = None
    text_column: str | Sequence[str] = ()
    samples: int | None = None
    window: int | None = None
    op_library: StrPath | Sequence[StrPath] = ()
    progress: Progress = silent


@taking_fields_of(Arguments)
def quantize(given: Arguments) -> Quantization:
    """Replace a model's linear layers by MixQ nodes. The keywords are the options of `mixq quantize`.

    `model` is a file, a folder, a name on the Hugging Face Hub or a ModelProto, and is never changed. `calib` is a path
    or any iterable of feeds. The result is written to `output` if that is given, and is also at hand as `.model`. Of a
    model with several graphs, the result has the whole model's files and sizes and otherwise describes the last, and
    `.graphs` has them all.
    A budget that can't be met raises `BudgetError`.
    """
    calib, tokenizer, output, progress = given.calib, given.tokenizer, given.output, given.progress
    columns, reading = Columns.of(given.text_column), (tokenizer, given.samples, given.window)
    if calib is None and (columns.text or any(option is not None for option in reading)):
        flags = "--text-column, --tokenizer, --samples and --window"
        raise MixQError(f"{flags} say how to read the samples: pass --calib DATA too")
    source = locate(given.model, Request(given.variant, given.revision, given.task), progress)
    data = None if calib is None else Samples(source, calib, columns, *reading, progress)
    if len(source.graphs) > 1 and (files := [name for name in _OF_ONE_GRAPH if getattr(given, name) is not None]):
        source.only_graph(flag(files[0]))

    data_inputs, has_several = files_of(calib, tokenizer), len(source.graphs) > 1

    def run(graph: str, path: StrPath | None, options: Options) -> Quantization:
        staged = titled(progress, graph) if has_several else progress
        feeds = partial(data.feeds, graph) if data and options.calib is not None else None
        result = pipeline.quantize(
            source.graphs[graph], path, options, feeds, data_inputs, staged, is_part=has_several, task=given.task
        )
        remove_local_paths(result._model.proto)  # Users save `.model` themselves too.
        if data and not feeds and result.layers:
            return replace(result, notes=(_NO_SAMPLES.format(data.parts.advice(graph)), *result.notes))
        return result

    @using_op_libraries(given.op_library)
    def run_all(paths: Mapping[str, StrPath | None]) -> dict[str, Quantization]:
        options = {graph: _options_for(graph, given, source, data) for graph in paths}  # A refusal comes early.
        results = {graph: run(graph, path, options[graph]) for graph, path in paths.items()}
        _require_change([*results.values()], given, source)
        return results

    if output is None:
        return _combined(run_all(dict.fromkeys(source.graphs)), source)
    inputs = [*source.files(), *data_inputs, *filter(None, (given.stats, given.plan))]
    extra = [given.save_stats, given.save_plan]
    is_whole = source.is_folder and not os.fspath(output).lower().endswith(".onnx")
    if is_whole:
        folder, names = Path(output), _output_names(source)
    else:
        only = source.only_graph("an output that ends in .onnx")
        file = graph_in_folder(output, [Path(only)] if isinstance(only, str | os.PathLike) else [])
        if file is None:
            check_outputs([output, *extra], inputs)
            return _combined(run_all(dict.fromkeys(source.graphs, output)), source)
        folder, names = file.parent, dict.fromkeys(source.graphs, file.name)

    has_plans = given.save_plan is None and given.budget is not None
    graphs = {name: load_model(source.graphs[graph]) for graph, name in names.items()}
    contents = Contents(
        command="quantize",
        origin=origin_of([*graphs.values()], source.home),
        graphs=graphs,
        copies=source.settings.to_copy() if is_whole else {},
        others=[plan_name(name) for name in names.values() if has_plans],
        source_folders=source.folders() if is_whole else (),
        is_whole=is_whole,
    )
    with writing_folder(folder, contents, inputs, extra) as draft:
        results = run_all({graph: draft / name for graph, name in names.items()})
    moved = {names[graph]: _moved(result, draft, folder) for graph, result in results.items()}
    return _combined(moved, source, [folder / name for name in contents.copies])


def _options_for(graph: str, given: Arguments, source: Source, data: Samples | None) -> Options:
    filters = filters_for(source, graph, given.include, given.exclude)
    options = replace(given, **filters)
    if options.dtype is None and not options.attention_alone and _is_fp32_decoder(source, graph):
        announce("This decoder gets --dtype fp16, as generating fast needs 16 bits. --dtype fp32 keeps its type.")
        options = replace(options, dtype="fp16")
    if data is None or data.reaches(graph):
        return options
    if options.cache == "int8" and has_cache(value.name for value in load_model(source.graphs[graph]).inputs):
        raise MixQError(f"--cache int8 needs samples, and none is for '{graph}'. {data.parts.advice(graph)}")
    if options.budget and any(x.state == TO_BE_QUANTIZED for x in inspect_model(source.graphs[graph], **filters).rows):
        raise MixQError(
            f"{options.budget} is measured in every graph, and no sample is for '{graph}'. "
            f"{data.parts.advice(graph)} Or leave its layers in float with --exclude."
        )
    return replace(options, max_kl=None, min_cosine=None).without_data()


def _is_fp32_decoder(source: Source, graph: str) -> bool:
    """Return whether a folder or a checkpoint is one that `mixq build` would give to GenAI, but for its type."""
    if not source.is_folder or len(source.graphs) > 1 or not is_decoder(model := load_model(source.graphs[graph])):
        return False
    return not any(uses_type(model.proto, narrow) for narrow in (TensorProto.FLOAT16, TensorProto.BFLOAT16))


def _require_change(results: Sequence[Quantization], options: Options, source: Source) -> None:
    """One graph may have nothing to replace, but not all of them."""
    if any(result.layers for result in results):
        return
    if not options.for_attention:
        raise no_layer_error(source.name, [layer for result in results for layer in result.skipped])
    require_fused([block for result in results for block in result.attention], source.name)


def _output_names(source: Source) -> dict[str, str]:
    """Return each graph's file name in the output. GenAI's configuration has its own names."""
    listed_files = {*named_graphs(source.settings)}
    files = {graph: Path(str(file)).name for graph, file in source.graphs.items()}
    names = {
        graph: file if file in listed_files and graph not in listed_files else graph for graph, file in files.items()
    }
    if missing := sorted(listed_files - {*names.values()}):
        raise MixQError(f"{source.name}: {GENAI_CONFIG} names {listed(missing)}, but the graphs are {listed([*names])}")
    return names


def filters_for(source: Source, graph: str, include: Patterns, exclude: Patterns) -> dict[str, Any]:
    """Return the patterns without those that match only in other graphs. One that matches in none stays an error."""
    if len(source.graphs) == 1:
        return {"include": include, "exclude": exclude}

    def matches(pattern: str, name: str) -> bool:
        with suppress(MixQError):
            return bool(inspect_model(source.graphs[name], exclude=pattern).rows)
        return False

    def own(patterns: Patterns) -> list[str]:
        given = [patterns] if isinstance(patterns, str) else patterns or ()
        return [p for p in given if matches(p, graph) or not any(matches(p, other) for other in source.graphs)]

    return {"include": own(include) or include, "exclude": own(exclude)}


def _moved(result: Quantization, draft: Path, folder: Path) -> Quantization:
    def place(file: Path) -> Path:
        return folder / file.relative_to(draft) if file.is_relative_to(draft) else file

    return replace(result, files=tuple(map(place, result.files)), plan=result.plan and place(result.plan))


def _combined(results: Mapping[str, Quantization], source: Source, others: Sequence[Path] = ()) -> Quantization:
    *_, last = results.values()
    if not source.is_folder:
        return last
    files = dict.fromkeys([*last.files, *(file for result in results.values() for file in result.files), *others])
    before, after = source.stored_bytes(), sum(result.output_bytes for result in results.values())
    graphs = {name: replace(x, source_bytes=before) if len(results) == 1 else x for name, x in results.items()}
    return replace(last, files=tuple(files), graphs=graphs, source_bytes=before, output_bytes=after)
