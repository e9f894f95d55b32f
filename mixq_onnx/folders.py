"""`quantize` for a model as users have it: each of its graphs goes through the pipeline, and into a whole folder."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from mixq_onnx import pipeline
from mixq_onnx.data import DataSource
from mixq_onnx.data.dataset import Columns
from mixq_onnx.data.load import data_files
from mixq_onnx.data.settings import GENAI_CONFIG
from mixq_onnx.execution.cpu import using_op_libraries
from mixq_onnx.graph.load import ModelSource, load_model
from mixq_onnx.graph.walk import model_nodes
from mixq_onnx.inspection import inspect_model
from mixq_onnx.ops.builder import is_mixq
from mixq_onnx.quantization.options import Options
from mixq_onnx.quantization.planning.selection import Patterns
from mixq_onnx.result import Quantization
from mixq_onnx.sources.locate import Source, locate
from mixq_onnx.sources.samples import Samples
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import StrPath, check_outputs, output_file, resolved, whole_folder
from mixq_onnx.support.progress import Progress, silent, titled
from mixq_onnx.support.wording import flag, listed

_OF_ONE_GRAPH = ("plan", "save_plan", "stats", "save_stats")


def quantize(
    model: ModelSource,
    output: StrPath | None = None,
    *,
    variant: str | None = None,
    calib: DataSource | None = None,
    tokenizer: StrPath | None = None,
    text_column: str | Sequence[str] = (),
    samples: int | None = None,
    window: int | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    op_library: StrPath | Sequence[StrPath] = (),
    progress: Progress = silent,
    **options: Any,
) -> Quantization:
    """Replace a model's linear layers by MixQ nodes. The keywords are the options of `mixq quantize`.

    `model` is a file, a folder, a name on the Hugging Face Hub or a ModelProto, and is never changed. `calib` is a path
    or any iterable of feeds. The result is written to `output` if that is given, and is also at hand as `.model`. Of a
    model with several graphs, the result describes the last, and `.graphs` has them all.
    A budget that can't be met raises `BudgetError`.
    """
    columns = Columns.of(text_column)
    if calib is None and (columns.text or any(option is not None for option in (tokenizer, samples, window))):
        flags = "--text-column, --tokenizer, --samples and --window"
        raise MixQError(f"{flags} say how to read the samples: pass --calib DATA too")
    source = locate(model, variant, progress)
    data = None if calib is None else Samples(source, calib, columns, tokenizer, samples, window, progress)
    if len(source.graphs) > 1 and (given := [name for name in _OF_ONE_GRAPH if options.get(name) is not None]):
        source.only_graph(flag(given[0]))

    @using_op_libraries(op_library)
    def run(graph: str, path: StrPath | None) -> Quantization:
        staged = titled(progress, graph) if len(source.graphs) > 1 else progress
        feeds = partial(data.feeds, graph) if data else None
        checked = Options(calib=feeds, **options | filters_for(source, graph, include, exclude))
        return pipeline.quantize(source.graphs[graph], path, checked, data_files(calib, tokenizer), staged)

    if output is None:
        return _combined({graph: run(graph, None) for graph in source.graphs}, source)
    inputs = [*source.files(), *data_files(calib, tokenizer)]
    extra = [options.get("save_stats"), options.get("save_plan")]
    if not source.is_folder or os.fspath(output).lower().endswith(".onnx"):
        only = source.only_graph("an output that ends in .onnx")
        files = [Path(only)] if isinstance(only, str | os.PathLike) else []
        check_outputs([output_file(output, files), *extra], inputs)
        return _combined({graph: run(graph, output) for graph in source.graphs}, source)

    names = _output_names(source)
    folder, written = Path(output), [*names.values(), *source.settings.files]
    check_outputs([*(folder / name for name in written), *extra], inputs)
    with _replacing_an_earlier_output(folder, written), whole_folder(output) as draft:
        source.settings.copy_to(draft)
        results = {name: run(graph, draft / name) for graph, name in names.items()}
    moved = {name: _moved(result, draft, folder) for name, result in results.items()}
    return _combined(moved, source, [folder / name for name in source.settings.files])


def _output_names(source: Source) -> dict[str, str]:
    """Return each graph's file name in the output. GenAI's configuration has its own names."""
    named = source.settings.read(GENAI_CONFIG).get("model", {})
    listed_files = {part["filename"] for part in named.values() if isinstance(part, dict) and "filename" in part}
    files = {graph: Path(str(file)).name for graph, file in source.graphs.items()}
    names = {graph: file if file in listed_files else graph for graph, file in files.items()}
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


@contextmanager
def _replacing_an_earlier_output(folder: Path, written: Sequence[str]) -> Iterator[None]:
    """Refuse to mix with another model or overwrite its files. Afterwards, remove the earlier output's weights."""
    graphs = {file: load_model(file) for file in sorted(resolved(folder).glob("*.onnx")) if file.name[0] != "."}
    ours = [file.name for file, old in graphs.items() if any(is_mixq(node.op_type) for node in model_nodes(old.proto))]
    foreign = [file.name for file in graphs if file.name not in ours or file.name not in written]
    if clashes := foreign or ([] if ours else [name for name in written if (resolved(folder) / name).exists()]):
        raise MixQError(
            f"{folder} has {listed(clashes)}, which is no earlier output for this model: name another folder"
        )
    yield
    for file, old in graphs.items():
        for data in {*old.files} - {*load_model(file).files}:
            with suppress(OSError):
                data.unlink()


def _moved(result: Quantization, draft: Path, folder: Path) -> Quantization:
    def place(file: Path) -> Path:
        return folder / file.relative_to(draft) if file.is_relative_to(draft) else file

    return replace(result, files=tuple(map(place, result.files)), plan=result.plan and place(result.plan))


def _combined(results: Mapping[str, Quantization], source: Source, others: Sequence[Path] = ()) -> Quantization:
    *_, last = results.values()
    if not source.is_folder:
        return last
    files = dict.fromkeys([*last.files, *(file for result in results.values() for file in result.files), *others])
    return replace(last, files=tuple(files), graphs=dict(results))
