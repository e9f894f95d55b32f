"""Finding the files of a PyTorch checkpoint, from `transformers` or from `diffusers`."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mixq_onnx.data.settings import Settings
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import naming

_CARD = "README.md"
_PIPELINE = "model_index.json"
_DIFFUSION = "diffusion_pytorch_model"
_ADAPTER = ("adapter_config.json", "adapter_model.safetensors")


@dataclass(frozen=True)
class Checkpoint:
    name: str
    """What messages call it."""
    weights: Mapping[str, Path]
    """Every file of weights that its library may read, with their index."""
    settings: Settings
    pipeline_tag: str | None
    """The task that its model card states."""

    @property
    def folder(self) -> Path:
        return self.settings.files["config.json"].parent

    @property
    def is_diffusion(self) -> bool:
        return any(file.startswith(_DIFFUSION) for file in self.weights)


def has_checkpoint(files: Sequence[str]) -> bool:
    own = _within(_subfolder(files), files)
    return "config.json" in own and bool(_weights(own))


def fetch_checkpoint(name: str, files: Sequence[str], fetch: Callable[[str], Path]) -> Checkpoint:
    """Fetch a checkpoint's weights and settings. Of a diffusion pipeline, that is its transformer."""
    inner = _subfolder(files)
    own = _within(inner, files)

    def fetch_own(file: str) -> Path:
        return fetch(inner + file)

    if "config.json" not in own:
        lack = f"its pipeline has no {inner} folder" if inner else "no config.json of a model"
        raise MixQError(f"{name} has no .onnx file, and {lack} to export")
    if not (weights := _weights(own)):
        raise MixQError(
            f"{name} has no .onnx file, and no model.safetensors or {_DIFFUSION}.safetensors to export. Weights "
            "such as pytorch_model.bin are pickled and so never loaded."
        )
    indexes = Settings({file: fetch_own(file) for file in weights if file.endswith(".json")})
    shards = [shard for index in indexes.files for shard in indexes.read(index).get("weight_map", {}).values()]
    fetched = {file: fetch_own(file) for file in sorted({*weights, *shards, *_ADAPTER}.intersection(own))}
    tag = _read_pipeline_tag(fetch(_CARD)) if _CARD in files else None
    return Checkpoint(name, fetched, Settings.among(own, fetch_own), tag)


def _subfolder(files: Sequence[str]) -> str:
    return "transformer/" if _PIPELINE in files and not _weights(files) else ""


def _within(subfolder: str, files: Sequence[str]) -> list[str]:
    return [file.removeprefix(subfolder) for file in files if file.startswith(subfolder)]


def _weights(files: Sequence[str]) -> list[str]:
    """Return the weights or their index. A variant, such as `*.fp16.safetensors`, counts only where it is alone."""
    plain = re.compile(rf"(model|{_DIFFUSION})\.safetensors(\.index\.json)?")
    variant = re.compile(rf"{_DIFFUSION}\.(\w+\.safetensors|safetensors\.index\.\w+\.json)")
    return [*filter(plain.fullmatch, files)] or sorted(filter(variant.fullmatch, files))[:1]


def _read_pipeline_tag(card: Path) -> str | None:
    with naming(card, "read"):
        header = re.match(r"\s*---\n(.*?)\n---", card.read_text("utf-8-sig", "replace"), re.DOTALL)
    tag = header and re.search(r"^pipeline_tag:\s*[\"']?([\w-]+)", header[1], re.MULTILINE)
    return tag[1] if tag else None
