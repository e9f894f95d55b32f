"""The files that come with a model: its configuration, its tokenizer and its preprocessor."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from mixq_onnx.data.files import reading
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import replacing

GENAI_CONFIG = "genai_config.json"
PATTERNS = (
    *("config*.json", "*_config.json", "tokenizer*.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.*", "merges.txt", "normalizer.json", "*.model", "*.jinja", "chat_template.json"),
    *("modules.json", "*_Pooling/config.json", "LICENSE*", "NOTICE*"),
)


@dataclass(frozen=True)
class Settings:
    files: Mapping[str, Path] = field(default_factory=dict)
    """Each file by its name in the model's folder."""

    @classmethod
    def within(cls, *folders: Path) -> Self:
        """Find the files in these folders. Of two with one name, that in the earlier folder counts."""
        found = ((folder, file) for folder in reversed(folders) for p in PATTERNS for file in sorted(folder.glob(p)))
        return cls({file.relative_to(folder).as_posix(): file for folder, file in found if file.is_file()})

    @classmethod
    def beside(cls, model: Path) -> Self:
        """Find the files of a model file. The hub's repositories keep them above their `onnx` folder."""
        folder = model.absolute().parent
        return cls.within(folder, folder.parent) if folder.name == "onnx" else cls.within(model.parent)

    def copy_to(self, folder: Path) -> None:
        for name, file in self.files.items():
            with replacing(folder / name) as draft:
                shutil.copyfile(file, draft)

    def read(self, name: str) -> dict[str, Any]:
        """Return a JSON file's fields, or none if the model has no such file."""
        if name not in self.files:
            return {}
        with reading(self.files[name], "JSON"):
            content = json.loads(self.files[name].read_bytes())
        if not isinstance(content, dict):
            raise MixQError(f"{self.files[name]}: a configuration is a JSON object, not a {type(content).__name__}")
        return content

    def generation(self) -> dict[str, Any]:
        """Return the settings for generating, such as `eos_token_id`, from whichever files have them."""
        files = self.read("config.json"), self.read(GENAI_CONFIG).get("model", {}), self.read("generation_config.json")
        return {name: value for fields in files for name, value in fields.items() if value is not None}

    def class_names(self) -> dict[int, str]:
        names = self.read("config.json").get("id2label") or {}
        return {int(number): str(name) for number, name in names.items() if number.isdecimal()}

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
