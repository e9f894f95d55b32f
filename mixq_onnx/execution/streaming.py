"""Generating text from a folder for ONNX Runtime GenAI, piece by piece."""

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mixq_onnx.data.companions import GENAI_CONFIG
from mixq_onnx.data.settings import Settings
from mixq_onnx.execution.cpu import runtime_errors
from mixq_onnx.execution.serving import Generating
from mixq_onnx.support.errors import MixQError

_BUILD = "mixq build QUANTIZED -o FOLDER --runtime onnxruntime"


@dataclass
class Stream:
    """Iterating over a stream generates the continuation of its prompt, always by the likeliest token."""

    folder: Path
    prompt: str
    most_tokens: int
    as_chat: bool
    """Whether the prompt is a user's message, if the model has a chat template."""
    prompt_tokens: int = field(default=0, init=False)
    seconds: list[float] = field(default_factory=list, init=False)
    """What each new token took. The first includes the prompt."""

    def __iter__(self) -> Iterator[str]:
        settings = Settings.within(self.folder) if self.folder.is_dir() else Settings()
        if not (model_settings := settings.read(GENAI_CONFIG).get("model")):
            raise MixQError(f"{self.folder} is no folder with a {GENAI_CONFIG}: `{_BUILD}` writes one")
        with runtime_errors(f"ONNX Runtime GenAI can't generate with {self.folder}"):
            loaded = Generating(self.folder, model_settings.get("decoder", {}))
            tokenizer = loaded.genai.Tokenizer(loaded.model)
            tokens = tokenizer.encode(self._text(tokenizer, settings))
            self.prompt_tokens, room = len(tokens), model_settings["context_length"]
            if not 0 < self.prompt_tokens < room:
                raise MixQError(f"the prompt has {self.prompt_tokens:,} tokens, and the model takes 1 to {room - 1:,}")
            pieces, start = tokenizer.create_stream(), time.perf_counter()
            for step in filter(None, loaded.tokens([tokens], [min(self.most_tokens, room - self.prompt_tokens)])):
                self.seconds.append(time.perf_counter() - start)
                yield pieces.decode(step[0])
                start = time.perf_counter()

    def _text(self, tokenizer: Any, settings: Settings) -> str:
        has_template = "chat_template.jinja" in settings.files or "chat_template" in settings.read(
            "tokenizer_config.json"
        )
        if not (self.as_chat and has_template):
            return self.prompt
        messages = json.dumps([{"role": "user", "content": self.prompt}])
        return str(tokenizer.apply_chat_template(messages, add_generation_prompt=True))
