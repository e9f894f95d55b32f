"""`mixq build --runtime onnxruntime`: a folder that any ONNX Runtime program can load, with no Python."""

import json
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from mixq_onnx.errors import MixQError
from mixq_onnx.execution.cuda import MODEL_NAME, for_kernels
from mixq_onnx.files import StrPath, check_outputs, naming, replacing, resolved, write_json
from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.save import save_model
from mixq_onnx.plugins.launch.targets import Targets
from mixq_onnx.plugins.onnxruntime.library import FILE_NAME, op_library
from mixq_onnx.progress import Progress

_GENAI_CONFIG = "genai_config.json"
_COMPANIONS = (
    *("config.json", "*_config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.*", "merges.txt", "*.model", "*.jinja"),
)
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
    model: Model,
    output: StrPath,
    capabilities: Iterable[int],
    tune: bool,
    progress: Progress,
    other_outputs: Sequence[StrPath | None] = (),
) -> ModelFolder:
    """Write the model, its op library, and the configuration and tokenizer that lie beside the model."""
    folder, companions, genai = Path(output), _companions(model), None
    config = companions.pop(Path(_GENAI_CONFIG), None)
    if config:
        genai, other_graphs = _for_genai(config, model.files[0])
        companions |= {file.relative_to(config.parent): file for file in other_graphs}
    names: list[StrPath] = [MODEL_NAME, FILE_NAME, *companions, *([_GENAI_CONFIG] if config else [])]
    inputs = [*model.files, *companions.values(), *([config] if config else [])]
    check_outputs([*(folder / name for name in names), *other_outputs], inputs)
    if (resolved(folder) / MODEL_NAME).exists() and not (resolved(folder) / FILE_NAME).exists():
        raise MixQError(f"{folder} has a {MODEL_NAME} that `mixq build` didn't write: name another folder")

    ready, nodes = for_kernels(model)
    targets = Targets(tuple(capabilities), tune, _USUAL_GPUS)
    companions[Path(FILE_NAME)] = op_library(targets.choices(nodes, progress))
    for name, file in companions.items():
        with replacing(folder / name) as draft:
            shutil.copyfile(file, draft)
    written = save_model(ready, folder / MODEL_NAME, progress)
    if genai:
        write_json(folder / _GENAI_CONFIG, genai)
    return ModelFolder(
        folder=folder,
        files=(*written, *(folder / name for name in names[1:])),
        kernel_nodes=len(nodes),
        architectures=tuple(targets.architectures(any(node.needs_fp8 for node in nodes))),
        genai=genai is not None,
    )


def _companions(model: Model) -> dict[Path, Path]:
    """Return the configuration and tokenizer files beside a model, by their names."""
    found = (file for pattern in _COMPANIONS for file in model.files[0].parent.glob(pattern)) if model.files else ()
    return {Path(file.name): file for file in sorted(found) if file.is_file()}


def _for_genai(path: Path, model_file: Path) -> tuple[dict[str, Any], list[Path]]:
    """Return GenAI's configuration with our model and library in it, and the files of its other graphs."""
    try:
        with naming(path, "read"):
            config = json.loads(path.read_bytes())
        graphs = [part for part in config["model"].values() if isinstance(part, dict) and "filename" in part]
        ours = next((part for part in graphs if part["filename"] == model_file.name), config["model"]["decoder"])
        others = [Path(part["filename"]) for part in graphs if part is not ours]
        ours["filename"] = MODEL_NAME
        options = ours.setdefault("session_options", {})
        options["custom_ops_library"] = FILE_NAME
        if not any("cuda" in map(str.lower, provider) for provider in options.get("provider_options", ())):
            options["provider_options"] = [{"cuda": {}}]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise MixQError(f"{path} is not a configuration of ONNX Runtime GenAI: {error!r}") from error
    if outside := [name for name in others if name.is_absolute() or ".." in name.parts]:
        raise MixQError(f"{path} names a model outside its folder: {outside[0]}")
    return config, [file for name in others for file in load_model(path.parent / name).files]
