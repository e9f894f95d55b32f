"""`mixq build --runtime onnxruntime`: a folder that any ONNX Runtime program can load, with no Python."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mixq_onnx.data.settings import GENAI_CONFIG, Settings
from mixq_onnx.execution.cuda import MODEL_NAME, for_kernels
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.save import save_model
from mixq_onnx.plugins.launch.targets import Targets
from mixq_onnx.plugins.onnxruntime.library import FILE_NAME, op_library
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import StrPath, check_outputs, naming, resolved, write_json
from mixq_onnx.support.progress import Progress

_USUAL_GPUS = (80, 89, 90, 100, 120)


@dataclass(frozen=True, kw_only=True)
class ModelFolder:
    """docs/onnxruntime.md describes the fields."""

    folder: Path
    files: tuple[Path, ...]
    kernel_nodes: int
    architectures: tuple[int, ...]
    genai: bool

    def to_dict(self) -> dict[str, Any]:
        return {**asdict(self), "folder": str(self.folder), "files": [*map(str, self.files)]}


def build_folder(
    graphs: Mapping[str, Model],
    settings: Settings,
    output: StrPath,
    capabilities: Iterable[int],
    tune: bool,
    progress: Progress,
    other_outputs: Sequence[StrPath | None] = (),
) -> ModelFolder:
    """Write the model's graphs, one op library for them all, and its configuration and tokenizer."""
    folder, companions, genai = Path(output), dict(settings.files), None
    models = {MODEL_NAME if len(graphs) == 1 else name: model for name, model in graphs.items()}
    if config := companions.pop(GENAI_CONFIG, None):
        genai, other_graphs = _for_genai(config, {model.files[0].name: name for name, model in models.items()})
        companions |= {str(file.relative_to(config.parent)): file for file in other_graphs}
    others = [FILE_NAME, *companions, *([GENAI_CONFIG] if config else [])]
    inputs = [*(file for model in models.values() for file in model.files), *companions.values()]
    check_outputs([*(folder / name for name in (*models, *others)), *other_outputs], [*inputs, *filter(None, [config])])
    for name in models:
        if (resolved(folder) / name).exists() and not (resolved(folder) / FILE_NAME).exists():
            raise MixQError(f"{folder} has a {name} that `mixq build` didn't write: name another folder")

    targets = Targets(tuple(capabilities), tune, _USUAL_GPUS)
    ready = {name: for_kernels(model, targets.chosen(needs_fp8=False)) for name, model in models.items()}
    nodes = [node for _, own in ready.values() for node in own]
    Settings(companions | {FILE_NAME: op_library(targets.choices(nodes, progress))}).copy_to(folder)
    written = [file for name, (model, _) in ready.items() for file in save_model(model, folder / name, progress)]
    if genai:
        write_json(folder / GENAI_CONFIG, genai)
    return ModelFolder(
        folder=folder,
        files=(*written, *(folder / name for name in others)),
        kernel_nodes=len(nodes),
        architectures=tuple(targets.architectures(any(node.needs_fp8 for node in nodes))),
        genai=genai is not None,
    )


def _for_genai(path: Path, renamed: Mapping[str, str]) -> tuple[dict[str, Any], list[Path]]:
    """Return GenAI's configuration with our graphs and library in it, and the files of its other graphs."""
    try:
        with naming(path, "read"):
            config = json.loads(path.read_bytes())
        graphs = [part for part in config["model"].values() if isinstance(part, dict) and "filename" in part]
        ours = [part for part in graphs if part["filename"] in renamed] or [config["model"]["decoder"]]
        others = [Path(part["filename"]) for part in graphs if part not in ours]
        for part in ours:
            part["filename"] = renamed.get(part.get("filename", ""), MODEL_NAME)
            options = part.setdefault("session_options", {})
            options["custom_ops_library"] = FILE_NAME
            if not any("cuda" in map(str.lower, provider) for provider in options.get("provider_options", ())):
                options["provider_options"] = [{"cuda": {}}]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise MixQError(f"{path} is not a configuration of ONNX Runtime GenAI: {error!r}") from error
    if outside := [name for name in others if name.is_absolute() or ".." in name.parts]:
        raise MixQError(f"{path} names a model outside its folder: {outside[0]}")
    return config, [file for name in others for file in load_model(path.parent / name).files]
