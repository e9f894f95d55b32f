"""Exporting a PyTorch checkpoint once, and keeping the result for later commands."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from mixq_onnx.data.companions import MODULES
from mixq_onnx.data.settings import Settings
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.save import save_model
from mixq_onnx.plugins.launch import disk_cache
from mixq_onnx.sources.checkpoints import Checkpoint
from mixq_onnx.sources.modules import EMBEDDING, UnsupportedModule, append_modules, lacks_modules, read_modules
from mixq_onnx.sources.tasks import DENOISING, Task, infer_task, task_named
from mixq_onnx.storage.manifest import Origin, Output, Stamp, digests, mark, read_manifest, write_manifest
from mixq_onnx.storage.origins import CACHED_EXPORT
from mixq_onnx.storage.swap import drafting, files_in
from mixq_onnx.storage.unrecorded import quantized_graph
from mixq_onnx.support.choices import announce
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.extras import needing_extra
from mixq_onnx.support.files import locked, naming, refuse_lfs_pointer
from mixq_onnx.support.progress import Progress

_VERSION = 3  # Raise it when the same checkpoint would be exported differently.
_GRAPH = "model.onnx"


def exported(checkpoint: Checkpoint, task_name: str | None, progress: Progress) -> Path:
    """Return a folder with the ONNX graphs of a checkpoint, for the given task or else the likeliest."""
    name, files = checkpoint.name, {**checkpoint.weights, **checkpoint.settings.files}
    task, evidence = (task_named(task_name), None) if task_name is not None else infer_task(checkpoint)
    if checkpoint.is_diffusion != (task is DENOISING):
        raise MixQError(f"--task {DENOISING.name} is for the models of diffusers, and is their only task")
    if evidence:
        announce(f"{name}: taking the task {task.name}, since {evidence}. --task chooses another.")
    folder = _entry(files, task.name)
    if not _is_whole(folder):
        for file in files.values():
            refuse_lfs_pointer(file)
        progress("Exporting to ONNX", 0, 1)
        _fill(folder, name, partial(_export, checkpoint, task))
        progress("Exporting to ONNX", 1, 1)
    elif (folder / _GRAPH).exists():
        _with_modules(folder / _GRAPH, checkpoint.settings, name)  # Warn again of modules that had to be left out.
    announce(f"{name}: using its export from PyTorch, which is kept in {folder}.")
    return folder


def completed(name: str, graph: Path, settings: Settings) -> Path:
    """Return a copy of a source graph with the modules of sentence-transformers that it lacks, or else the graph."""
    if MODULES not in settings.files or quantized_graph(graph) is not None:
        return graph
    if not (model := _with_modules(graph, settings, name)):
        return graph
    folder = _entry({**{f"graph {at}": file for at, file in enumerate(model.files)}, **settings.files}, EMBEDDING)
    if not _is_whole(folder):
        _fill(folder, name, lambda draft: save_model(model, draft / graph.name))
    announce(f"{name}: adding its modules to {graph.name}, for an output {EMBEDDING}. That graph is kept in {folder}.")
    return folder / graph.name


def _export(checkpoint: Checkpoint, task: Task, draft: Path) -> None:
    with needing_extra("export", f"exporting {checkpoint.name}"):
        from mixq_onnx.sources.exporting import export_checkpoint

        export_checkpoint(checkpoint, task, draft)
    if (draft / _GRAPH).exists() and (model := _with_modules(draft / _GRAPH, checkpoint.settings, checkpoint.name)):
        whole = save_model(model, draft / "whole.onnx")[0]  # Any weights beside it keep their file's name.
        for file in model.files:
            file.unlink()
        whole.rename(draft / _GRAPH)


def _with_modules(graph: Path, settings: Settings, name: str) -> Model | None:
    """Return the graph with the modules of sentence-transformers, or None if there are none that can be added."""
    if not (modules := read_modules(settings)) or not lacks_modules(model := load_model(graph)):
        return None
    try:
        return append_modules(model, modules)
    except UnsupportedModule as reason:
        message = "%s gets no output %s: %s. The graph ends at the tokens, and sentence-transformers does the rest."
        logging.getLogger("mixq_onnx").warning(message, name, EMBEDDING, reason)
        return None


def _entry(files: Mapping[str, Path], purpose: str) -> Path:
    """Return the folder in the cache, whose name is a digest of every byte of the `files`."""
    key = mark(_VERSION, purpose, sorted(zip(files, digests(files.values()), strict=True)))
    return disk_cache.writable_folder() / "exports" / key


def _fill(folder: Path, name: str, write: Callable[[Path], object]) -> None:
    with drafting(folder) as draft:
        write(draft.new)
        with naming(folder, "write"):
            sizes = {file: Stamp((draft.new / file).stat().st_size, None) for file in files_in(draft.new)}
            write_manifest(draft.new, [Output(CACHED_EXPORT, Origin(Path(name).name, (folder.name,)), sizes)])
            if not draft.become_folder():
                with locked(folder):
                    if not _is_whole(folder):  # Otherwise another run came first, and may be reading its files.
                        draft.switch(stale=())


def _is_whole(folder: Path) -> bool:
    """Return whether an entry has every file that was exported, at its full size."""
    with suppress(MixQError, OSError):
        stamps = [item for output in read_manifest(folder) for item in output.files.items()]
        return bool(stamps) and all((folder / name).stat().st_size == stamp.bytes for name, stamp in stamps)
    return False
