"""Choosing, among the files around a model, those that it needs. Whatever is not known by name stays behind."""

import json
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

GENAI_CONFIG = "genai_config.json"
MODULES = "modules.json"

_CONFIGURATIONS = (
    r"((genai|generation|tokenizer|audio_tokenizer|feature_extractor)_)?config\.json",
    r"((audio|image|video)_)?(pre)?processor(_config)?\.json",
    r"modules\.json|config_sentence_transformers\.json|\d+_Pooling/config\.json",
    r"sentence_(bert|roberta|distilbert|camembert|albert|xlm-roberta|xlnet)_config\.json",
)
_TOKENIZERS = (
    r"(tokenizer(\.[\d.]+)?|tekken|special_tokens_map|added_tokens|normalizer|byte_maps|emoji)\.json",
    r"((entity|target)_)?vocab(-src|-tgt)?\.(json|txt|bpe)|word_(shape|pronunciation)\.json",
    r"merges\.txt|dict\.txt|bpe\.codes|prophetnet\.tokenizer|[^/]+\.(spm|tiktoken)",
    r"(tokenizer|tiktoken|spiece|sentencepiece(\.bpe)?|spm(_char)?|bpe|vocab)\.model(\.v\d+)?",
    r"chat_template\.(jinja|json)|additional_chat_templates/[^/]+\.jinja",
)
_LICENCES = (r"(?!.*(?i:key))(LICEN[CS]E|NOTICE|COPYING|USE_POLICY)([-_.][\w.-]+)?",)
_KNOWN = re.compile("|".join((*_CONFIGURATIONS, *_TOKENIZERS, *_LICENCES)))
_MODULE_SETTINGS = re.compile(r"(cnn|lstm|router|wordembedding|whitespacetokenizer|phrasetokenizer)_config\.json")


def needed_files(files: Collection[str], fetch: Callable[[str], Path]) -> list[str]:
    """Return those of a folder's files that its model needs. Only a configuration is fetched, to see what it names."""

    def read(name: str) -> Any:
        return _lenient_json(fetch(name)) if name in files else None

    named = {*_named_files(read("tokenizer_config.json")), *_named_files(read(GENAI_CONFIG))}
    modules = [file for folder, kind in module_folders(read(MODULES)) for file in _module_files(folder, kind, files)]
    return sorted({*(file for file in files if _KNOWN.fullmatch(file) or file in named), *modules})


def _lenient_json(file: Path) -> Any:
    with suppress(OSError, ValueError):  # A damaged file is reported by whoever needs its fields.
        return json.loads(file.read_bytes())


def _named_files(fields: Any) -> Iterator[str]:
    """Yield what a configuration names as a `vocab_file`, an `adapter_filename` or the like."""
    for key, value in fields.items() if isinstance(fields, dict) else ():
        if isinstance(value, str) and key.endswith(("_file", "_filename")) and not value.endswith(".onnx"):
            yield PurePosixPath(value).name if value.startswith("/") else value
        yield from _named_files(value)


def module_folders(modules: Any) -> Iterator[tuple[PurePosixPath, str]]:
    """Yield the folder and the class of each module of sentence-transformers that has a folder of its own."""
    for module in modules if isinstance(modules, list) else ():
        if isinstance(module, dict) and isinstance(path := module.get("path"), str) and PurePosixPath(path).parts:
            yield PurePosixPath(path), str(module.get("type")).rpartition(".")[2]


def _module_files(folder: PurePosixPath, kind: str, files: Collection[str]) -> Iterator[str]:
    """Yield a module's settings and weights. A pickle is taken only for want of safetensors, and is never opened."""
    for file in map(PurePosixPath, files):
        if file.is_relative_to(folder):
            is_pickle = file.name == "pytorch_model.bin" and str(file.with_name("model.safetensors")) not in files
            is_weights = kind != "Transformer" and (is_pickle or file.suffix == ".safetensors")  # That is the graph.
            if is_weights or _KNOWN.fullmatch(file.name) or _MODULE_SETTINGS.fullmatch(file.name):
                yield str(file)
