"""Finding a model's graphs, and the files that come with them."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path, PurePosixPath

from onnx import ModelProto

from mixq_onnx.data.settings import Settings, local_files
from mixq_onnx.graph.load import ModelSource, load_model, read_graph
from mixq_onnx.graph.walk import all_tensors
from mixq_onnx.sources.checkpoints import Checkpoint, fetch_checkpoint, has_checkpoint
from mixq_onnx.sources.exports import completed, exported
from mixq_onnx.sources.genai import configured_models
from mixq_onnx.sources.own_outputs import eligible_graphs
from mixq_onnx.sources.request import USUAL, Request
from mixq_onnx.sources.variants import EMBEDDER, choose_variant, split_name
from mixq_onnx.storage.manifest import is_graph, recorded_files
from mixq_onnx.support import hub
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.progress import Progress, silent
from mixq_onnx.support.wording import listed


@dataclass(frozen=True)
class Source:
    name: str
    graphs: Mapping[str, ModelSource]
    """Each graph by its name without the variant's, in the order of use."""
    settings: Settings = field(default_factory=Settings)
    is_folder: bool = False
    home: str | None = None
    """Where the model lives if its graphs are in a cache: the checkpoint's absolute path, or its place on the hub."""
    made_from: Sequence[Path] = ()
    """The user's weights or graph, if the graphs were made from those."""
    checkpoint: Checkpoint | None = None
    """The PyTorch model, if the graphs are its export."""
    task: str | None = None
    """The task of that export, unless it was worked out from the checkpoint."""

    def only_graph(self, purpose: str) -> ModelSource:
        if len(self.graphs) > 1:
            files = listed([*map(str, self.graphs.values())])
            raise MixQError(f"{self.name} has several graphs, and {purpose} takes one. Name one of {files}.")
        return next(iter(self.graphs.values()))

    def files(self) -> list[Path]:
        """List every file that a command may read, and so must not write."""
        paths = [graph for graph in self.graphs.values() if not isinstance(graph, ModelProto)]
        stored = [file for path in paths for file in load_model(path).files]
        return [*stored, *self.made_from, *self.settings.files.values(), *self.neighbours().values()]

    def stored_bytes(self) -> int:
        """Return the model's size as the user has it: a checkpoint's, and not that of its export in fp32."""
        made_from = sum(file.stat().st_size for file in self.made_from)
        return made_from or sum(load_model(graph).size_on_disk for graph in self.graphs.values())

    def folders(self) -> list[Path]:
        """List the folders in which the files that come with the model were looked for."""
        graphs = [Path(graph) for graph in self.graphs.values() if not isinstance(graph, ModelProto)]
        return [*{file.parent for file in (*graphs, *self.settings.files.values())}]

    def neighbours(self) -> dict[str, Path]:
        """Return the other graphs of the same variant that lie beside a single file."""
        file = next(iter(self.graphs.values()))
        if self.is_folder or isinstance(file, ModelProto):
            return {}
        others = ((other, *split_name(other.name)) for other in sorted(Path(file).parent.glob("*.onnx")))
        own_name, own_variant = split_name(Path(file).name)
        return {name: other for other, name, variant in others if variant == own_variant and name != own_name}


def locate(
    model: ModelSource | Source,
    request: Request = USUAL,
    progress: Progress = silent,
    *,
    quantized: bool = False,
) -> Source:
    """Find a model. One on the hub is downloaded, and one with no ONNX file is exported.

    `quantized` says which is meant where a folder holds both a source and an output of ours.
    """
    if isinstance(model, Source):
        return model
    name = "the given ModelProto" if isinstance(model, ModelProto) else os.fspath(model)
    if not isinstance(model, ModelProto) and _may_be_on_the_hub(name):
        commit = hub.commit_of(name, request.revision)
        files, fetch = hub.file_names(name, commit), partial(hub.download, name, revision=commit)
        return _in_repository(name, files, _graphs(files), fetch, request, progress)
    if request.revision is not None:
        raise MixQError(f"--revision chooses a commit on the Hugging Face Hub, and {name} is not a name there")
    if not isinstance(model, ModelProto) and os.path.isdir(name):
        return _in_folder(name, request, progress, quantized)
    if request.variant is not None:
        raise MixQError("--variant chooses among the models of a folder or a repository, and this is a single file")
    if request.task is not None:
        raise MixQError("--task says what a PyTorch checkpoint is exported for, and this is a single ONNX file")
    if isinstance(model, ModelProto):
        return Source(name, {"model.onnx": model})
    path = Path(name)
    return Source(name, {split_name(path.name)[0]: path}, Settings.beside(path))


def _may_be_on_the_hub(name: str) -> bool:
    """A mistyped path should be reported as that, and not be sent to the hub."""
    looks_local = name.lower().endswith(".onnx") or os.path.lexists(name.partition("/")[0])
    return hub.is_repository_name(name) and not looks_local


def _graphs(files: Sequence[str]) -> list[str]:
    return [file for file in files if is_graph(file)]


def _in_folder(name: str, request: Request, progress: Progress, quantized: bool) -> Source:
    folder = Path(name)
    files = [*local_files(folder)]
    graphs = eligible_graphs(folder, files, has_checkpoint(files), quantized)
    return _in_repository(name, files, graphs, folder.joinpath, request, progress)


def _in_repository(
    name: str,
    files: Sequence[str],
    graphs: Sequence[str],
    fetch: Callable[[str], Path],
    request: Request,
    progress: Progress,
) -> Source:
    is_local, has_weights = os.path.isdir(name), any(file.endswith(".safetensors") for file in files)
    if has_weights and request.task is request.variant is None:
        request = Request(task=request.earlier_task)
    if graphs and request.task is not None:
        if request.variant is not None:
            raise MixQError("--task exports the checkpoint, and --variant takes ONNX files as they are: give only one")
        if not has_weights:
            raise MixQError(f"{name} has no safetensors to export for --task. Leave it out to take the ONNX files.")
    if not graphs or request.task is not None:
        if request.variant is not None:
            raise MixQError(f"{name} has no ONNX file, so --variant has nothing to choose from")
        return _from_checkpoint(fetch_checkpoint(name, files, fetch), request.task, progress)
    configured = configured_models(files, graphs, fetch)
    chosen = choose_variant(graphs, request.variant, name, configured)
    graph, file = next(iter(chosen.items()))
    inner = PurePosixPath(file).parents[graph.count("/")]  # A configuration may name graphs in subfolders.
    paths = {graph: _with_its_data(file, files, fetch) for graph, file in chosen.items()}
    paths = paths if [*paths] in configured.values() else _in_order(paths)
    settings = _settings(files, fetch, PurePosixPath()) | _settings(files, fetch, inner)
    home = None if is_local else str(name / inner).removesuffix("/onnx")
    if not settings and (first := next(iter(paths.values()))).parent.name == "onnx":
        return Source(name, paths, Settings.beside(first), True, home)
    return _with_modules(Source(name, paths, Settings(settings), True, home))


def _from_checkpoint(checkpoint: Checkpoint, task: str | None, progress: Progress) -> Source:
    name, folder = checkpoint.name, exported(checkpoint, task, progress)
    made = {file: folder / file for file in recorded_files(folder)}
    settings = Settings({**checkpoint.settings.files, **Settings.among(made, made.__getitem__).files})
    paths = _in_order({file: made[file] for file in _graphs([*made])})
    home = os.path.abspath(name) if os.path.isdir(name) else name
    return Source(name, paths, settings, True, home, [*checkpoint.weights.values()], checkpoint, task)


def _with_modules(source: Source) -> Source:
    """Give a model of sentence-transformers the modules that its published graph lacks."""
    (graph, file), *others = ((graph, Path(str(file))) for graph, file in source.graphs.items())
    if others or (whole := completed(source.name, file, source.settings)) == file:
        return source
    home = source.home or os.path.abspath(file.parent).removesuffix(f"{os.sep}onnx")
    return replace(source, graphs={graph: whole}, home=home, made_from=load_model(file).files)


def _in_order(graphs: Mapping[str, Path]) -> dict[str, Path]:
    def place(name: str) -> tuple[bool, bool, bool, str]:
        return name != EMBEDDER, name.startswith(("decoder", "model", "language")), "merged" in name, name

    return {name: graphs[name] for name in sorted(graphs, key=place)}


def _with_its_data(file: str, files: Sequence[str], fetch: Callable[[str], Path]) -> Path:
    path = fetch(file)
    entries = (entry for tensor in all_tensors(read_graph(path)[0]) for entry in tensor.external_data)
    for location in {entry.value for entry in entries if entry.key == "location"}:
        if (data := (PurePosixPath(file).parent / str(location)).as_posix()) in files:  # Loading reports the others.
            fetch(data)
    return path


def _settings(files: Sequence[str], fetch: Callable[[str], Path], folder: PurePosixPath) -> dict[str, Path]:
    inside = {str(path.relative_to(folder)) for path in map(PurePosixPath, files) if path.is_relative_to(folder)}
    return dict(Settings.among(inside, lambda file: fetch(str(folder / file))).files)
