"""`mixq build --runtime onnxruntime`: a folder that any ONNX Runtime program can load, with no Python."""

import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mixq_onnx.data.companions import GENAI_CONFIG
from mixq_onnx.data.settings import Settings
from mixq_onnx.execution.cuda import MODEL_NAME, for_kernels
from mixq_onnx.execution.genai import adapt_configuration, for_genai, generates
from mixq_onnx.graph.gaps import Outside
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.quantized import mixq_nodes
from mixq_onnx.graph.save import record_version, save_model
from mixq_onnx.passes.outside import find_outside
from mixq_onnx.passes.runs import group_runs
from mixq_onnx.plugins.launch.targets import Targets
from mixq_onnx.plugins.onnxruntime.library import FILE_NAME, op_library
from mixq_onnx.plugins.onnxruntime.versions import lower_versions
from mixq_onnx.storage.folder import writing_folder
from mixq_onnx.storage.manifest import MANIFEST, Origin
from mixq_onnx.storage.ownership import Contents
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import StrPath, naming, write_json
from mixq_onnx.support.progress import Progress
from mixq_onnx.support.version import WRITTEN_BY

_USUAL_GPUS = (80, 89, 90, 100, 120)


@dataclass(frozen=True, kw_only=True)
class ModelFolder:
    """docs/onnxruntime.md describes the fields."""

    folder: Path
    files: tuple[Path, ...]
    kernel_nodes: int
    architectures: tuple[int, ...]
    genai: bool
    outside: tuple[Outside, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        return {**WRITTEN_BY, **asdict(self), "folder": str(self.folder), "files": [*map(str, self.files)]}


def build_folder(
    graphs: Mapping[str, Model],
    settings: Settings,
    origin: Callable[[], Origin],
    output: StrPath,
    capabilities: Iterable[int],
    tune: bool,
    progress: Progress,
    other_outputs: Sequence[StrPath | None] = (),
    *,
    converts: bool | None = None,
) -> ModelFolder:
    """Write the model's graphs, one op library for them all, and its configuration and tokenizer.

    A decoder gets the form for GenAI if it `converts`, and by default if it can.
    """
    folder, copies = Path(output), settings.to_copy()
    models = {MODEL_NAME if len(graphs) == 1 else name: model for name, model in graphs.items()}
    genai, unchanged = None, dict[str, Model]()
    if config := copies.get(GENAI_CONFIG):
        genai, unchanged = adapt_configuration(
            config, {name if "/" in name else model.files[0].name: name for name, model in models.items()}
        )
    if converts and not genai and len(models) > 1:
        raise MixQError(f"--genai takes one decoder, or a model that has a {GENAI_CONFIG}, not {len(models)} graphs")
    is_alone = len(models) == 1 and not unchanged
    if converts is not False and is_alone and (generates(models[MODEL_NAME]) or (converts and not genai)):
        models[MODEL_NAME], genai = for_genai(models[MODEL_NAME], settings, genai, insists=bool(converts))
    contents = Contents(
        command="build",
        origin=origin,
        graphs=models | unchanged,
        copies=copies,
        others=[FILE_NAME, *([GENAI_CONFIG] if genai else [])],
        source_folders=[model.files[0].parent for model in models.values() if model.files],
    )
    inputs = [*(file for model in contents.graphs.values() for file in model.files), *copies.values()]
    with writing_folder(folder, contents, inputs, other_outputs) as draft:
        targets = Targets(tuple(capabilities), tune, _USUAL_GPUS)
        # A graph with no MixQ node, such as an embedding graph, is carried along. If none has one, that is refused.
        quantized = {name: model for name, model in models.items() if any(mixq_nodes(model))} or models
        ready = {name: for_kernels(model, targets.chosen(needs_fp8=False)) for name, model in quantized.items()}
        nodes = [node for _, own in ready.values() for node in own]
        grouped = {name: group_runs(model) for name, (model, _) in ready.items()}
        library = op_library(targets.choices(nodes, progress), runs=[run for _, own in grouped.values() for run in own])
        with naming(folder / FILE_NAME, "write"):
            shutil.copyfile(library, draft / FILE_NAME)
        final = models | {name: model for name, (model, _) in grouped.items()}
        saved = {name: record_version(lower_versions(model)) for name, model in final.items()} | unchanged
        written = [file for name, model in saved.items() for file in save_model(model, draft / name, progress)]
        if genai:
            write_json(draft / GENAI_CONFIG, genai)
    names = dict.fromkeys([*(file.relative_to(draft) for file in written), *copies, *contents.others, MANIFEST])
    return ModelFolder(
        folder=folder,
        files=tuple(folder / str(name) for name in names),
        kernel_nodes=len(nodes),
        architectures=tuple(targets.architectures(any(node.needs_fp8 for node in nodes))),
        genai=genai is not None,
        outside=tuple(group for model, _ in ready.values() for group in find_outside(model)),
    )
