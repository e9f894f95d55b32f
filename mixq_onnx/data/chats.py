"""Reading a conversation as the text that a chat model is given."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from mixq_onnx.data.files import read_text
from mixq_onnx.data.settings import Settings
from mixq_onnx.support import hub
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import StrPath

if TYPE_CHECKING:
    import jinja2

Turn = dict[str, Any]
"""One message, with at least a `role` and a `content` that are strings."""

CHAT_COLUMNS = ("messages", "conversations", "conversation")
INSTRUCTION_COLUMNS = tuple(product(("instruction", "prompt"), ("output", "response", "completion")))
"""The columns of a request and of its answer, as in Alpaca."""
INPUT_COLUMNS = ("input", "context")
"""Columns that may hold what the request is about."""
_FILES = ("tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json")
_ROLES = {"human": "user", "gpt": "assistant"}  # as ShareGPT calls them
_JSON_CHAT = re.compile(r'\s*\[\s*\{\s*"')
_TRAINING_MARK = re.compile(r"(\{%[-+]?)\s*(end)?generation\s*([-+]?%\})")


def chat_template(settings: Settings, tokenizer: StrPath) -> "ChatTemplate | None":
    """Return the template that comes with a tokenizer, or else the model's."""
    path, name = Path(tokenizer), str(tokenizer)
    if path == settings.tokenizer_file():
        return ChatTemplate.of(settings)
    if path.exists():
        own = Settings.within(path if path.is_dir() else path.parent)
    else:
        own = Settings({file: hub.download(name, file) for file in hub.file_names(name) if file in _FILES})
    return ChatTemplate.of(own) or ChatTemplate.of(settings)


def turns_of(cell: Any, origin: str) -> list[Turn] | None:
    """Return the turns of a cell that holds a list of messages, or its JSON as in a CSV file. Other cells have none."""
    if isinstance(cell, str) and _JSON_CHAT.match(cell):
        try:
            cell = json.loads(cell)
        except (ValueError, RecursionError):
            return None
    if not (isinstance(cell, list) and all(isinstance(message, dict) for message in cell)):
        return None
    return [_turn(message, f"{origin}, message {number}") for number, message in enumerate(cell, 1)]


def _turn(message: dict[str, Any], origin: str) -> Turn:
    message = {name: value for name, value in message.items() if value is not None}  # Parquet fills in absent fields.
    role, content = message.get("role", message.get("from")), message.get("content", message.get("value", ""))
    if isinstance(content, list):  # Parts, of which some may be pictures.
        texts = (part.get("text") if isinstance(part, dict) else part for part in content)
        content = "\n".join(text for text in texts if isinstance(text, str))
    if not (isinstance(role, str) and isinstance(content, str)):
        raise MixQError(f'{origin}: a message has the strings "role" and "content", or "from" and "value"')
    role = role.strip().casefold()
    return message | {"role": _ROLES.get(role, role), "content": content}


def instruction_turns(*texts: str) -> list[Turn]:
    """Return the chat for a request, any inputs to it, and its answer."""
    *request, answer = texts
    contents = {"user": "\n\n".join(filter(None, request)), "assistant": answer}
    return [{"role": role, "content": content} for role, content in contents.items() if content]


def plain_text(turns: list[Turn]) -> str:
    return "\n".join(f"{turn['role']}: {turn['content']}" for turn in turns if turn["content"].strip())


@dataclass(frozen=True)
class ChatTemplate:
    """A model's chat template. It comes with a download, so it runs in Jinja's sandbox."""

    source: str
    tokens: dict[str, str]
    """The special tokens that it may use, such as `bos_token`."""

    @classmethod
    def of(cls, settings: Settings) -> "ChatTemplate | None":
        config, file = settings.read("tokenizer_config.json"), settings.files.get("chat_template.jinja")
        source = read_text(file) if file else (settings.read("chat_template.json") | config).get("chat_template")
        if isinstance(source, list):  # Several, by name.
            named = {each.get("name"): each.get("template") for each in source if isinstance(each, dict)}
            source = named.get("default")
        if not isinstance(source, str):
            return None
        fields = settings.read("special_tokens_map.json") | config
        found = {name: x.get("content") if isinstance(x, dict) else x for name, x in fields.items()}
        return cls(source, {name: x for name, x in found.items() if name.endswith("_token") and isinstance(x, str)})

    def render(self, turns: Sequence[Turn], origin: str) -> str:
        chat = {"messages": [*turns], "add_generation_prompt": turns[-1]["role"] != "assistant", "tools": None}
        try:
            return self._compiled.render(chat | self.tokens)
        except Exception as error:  # A template is a program, and may raise anything.
            raise MixQError(f"{origin}: the model's chat template fails on this chat: {error}") from error

    @cached_property
    def _compiled(self) -> "jinja2.Template":
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json  # Jinja's own escapes for HTML.
        # The tag that marks an answer for training changes no text.
        source = _TRAINING_MARK.sub(lambda tag: f"{tag[1]} {'endif' if tag[2] else 'if true'} {tag[3]}", self.source)
        return environment.from_string(source, {"raise_exception": _refuse, "strftime_now": _format_date})


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _format_date(form: str) -> str:
    """Stand in for today's date with a fixed one, so that the same data always gives the same model."""
    return date(2025, 1, 1).strftime(form)
