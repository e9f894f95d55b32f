"""The files that come with a model: its configuration, its tokenizer and its preprocessor."""

import json
import logging
import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from mixq_onnx.data.companions import GENAI_CONFIG, MODULES, module_folders, needed_files
from mixq_onnx.data.files import reading
from mixq_onnx.support.errors import MixQError

_DEEPEST = 2  # ONNX Runtime GenAI's repositories have folders such as cuda/cuda-fp16.
TOKENIZER_FORMS = (("tokenizer.json",), ("vocab.json", "merges.txt"), ("vocab.txt",))
"""The files that can make up a tokenizer, in the order of preference."""


@dataclass(frozen=True)
class Settings:
    files: Mapping[str, Path] = field(default_factory=dict)
    """Each file by its name in the model's folder."""

    @classmethod
    def among(cls, files: Collection[str], fetch: Callable[[str], Path]) -> Self:
        """Choose from the files of a folder or a repository."""
        fetched = {name: fetch(name) for name in needed_files(files, fetch)}
        return cls({name: file for name, file in fetched.items() if file.is_file()})

    @classmethod
    def within(cls, *folders: Path) -> Self:
        """Find the files in these folders. Of two with one name, that in the earlier folder counts."""
        found: dict[str, Path] = {}
        for folder in reversed(folders):
            # A single file may lie in a folder as large as a home, which is searched only if it has modules.
            everything = local_files(folder) if (folder / MODULES).is_file() else _likely_files(folder)
            found |= cls.among({*everything}, folder.joinpath).files
        return cls(found)

    @classmethod
    def beside(cls, model: Path) -> Self:
        """Find the files of a model file. The hub's repositories keep them above their `onnx` folder."""
        folder = model.absolute().parent
        return cls.within(folder, folder.parent) if folder.name == "onnx" else cls.within(model.parent)

    def to_copy(self) -> dict[str, Path]:
        """Return the files for an output, and warn of each module that it will lack."""
        if MODULES in self.files:
            with reading(self.files[MODULES], "JSON"):
                modules = json.loads(self.files[MODULES].read_bytes())
            for folder, kind in module_folders(modules):
                if kind != "Normalize" and not any(name.startswith(f"{folder}/") for name in self.files):
                    message = "%s names the module '%s', which is not in the model's folder, so the output lacks it"
                    logging.getLogger("mixq_onnx").warning(message, self.files[MODULES], folder)
        return dict(self.files)

    def read(self, name: str) -> dict[str, Any]:
        """Return a JSON file's fields, or none if the model has no such file."""
        if name not in self.files:
            return {}
        with reading(self.files[name], "JSON"):
            content = json.loads(self.files[name].read_bytes())
        if not isinstance(content, dict):
            raise MixQError(f"{self.files[name]}: a configuration is a JSON object, not a {type(content).__name__}")
        return content

    def tokenizer_file(self) -> Path | None:
        """Return the first file of the model's own tokenizer, if it has one."""
        form = tokenizer_form(self.files)
        return self.files[form[0]] if form else None

    def generation(self) -> dict[str, Any]:
        """Return the settings for generating, such as `eos_token_id`, from whichever files have them."""
        files = self.read("config.json"), self.read(GENAI_CONFIG).get("model", {}), self.read("generation_config.json")
        return {name: value for fields in files for name, value in fields.items() if value is not None}

    def class_names(self) -> dict[int, str]:
        names = self.read("config.json").get("id2label") or {}
        if not isinstance(names, dict | list):
            raise MixQError(f"{self.files['config.json']}: id2label is an object or a list, not {names!r:.40}")
        numbered = names.items() if isinstance(names, dict) else enumerate(names)
        return {int(number): str(name) for number, name in numbered if str(number).isdecimal()}

    def head_size(self) -> int | None:
        """Return the width of one attention head in the decoder, if a configuration tells it."""
        config = self.read("config.json") | self.read(GENAI_CONFIG).get("model", {}).get("decoder", {})
        if stated := config.get("head_size") or config.get("head_dim") or config.get("d_kv"):
            return int(stated)
        width, heads = config.get("hidden_size"), config.get("num_attention_heads")
        return width // heads if width and heads else None

    def most_tokens(self) -> int | None:
        """Return the longest sequence that the model takes, if a configuration tells it."""
        config, tokenizer = self.read("config.json"), self.read("tokenizer_config.json")
        positions = config.get("max_position_embeddings") or config.get("n_positions")
        return int(min(positions, tokenizer.get("model_max_length") or positions)) if positions else None


def tokenizer_form(names: Collection[str]) -> tuple[str, ...] | None:
    """Return those of a folder's files that make up its tokenizer."""
    return next((form for form in TOKENIZER_FORMS if all(name in names for name in form)), None)


def local_files(folder: Path) -> Iterator[str]:
    """Yield the names of a model folder's files, but for hidden ones."""
    for inner, folders, names in os.walk(folder, followlinks=True):
        place = Path(inner).relative_to(folder)
        folders[:] = [name for name in folders if name[0] != "." and len(place.parts) < _DEEPEST]
        yield from ((place / name).as_posix() for name in names if name[0] != ".")


def _likely_files(folder: Path) -> Iterator[str]:
    for pattern in ("*", "*_Pooling/*", "additional_chat_templates/*"):
        yield from (file.relative_to(folder).as_posix() for file in folder.glob(pattern))
