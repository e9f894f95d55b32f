"""Telling apart the variants of one model, such as fp32, fp16 and INT8, by the names that exporters give files."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from mixq_onnx.support.choices import announce
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.wording import listed

DEFAULT = "default"

# A graph's usual name, and then the variant's.
_FILE = re.compile(
    r"(decoder_model_merged|decoder_with_past_model|decoder_model|encoder_model|embed_tokens|(?:vision|audio)_encoder"
    r"|model|encoder|decoder)(?:[_.-](.+))?"
)
_QUANTIZED = re.compile(r"int\d|(?<![a-z])q\d|quant|bnb|mixq|fp[48]|awq|gptq", re.IGNORECASE)
_PREFERRED = (DEFAULT, "onnx", ".*fp32.*", "fp16", ".*fp16.*", ".*")

Graphs = dict[str, str]
"""The path of each graph in its repository, by its name without the variant's."""


def choose_variant(files: Iterable[str], asked: str | None, origin: str) -> Graphs:
    """Return the variant that was asked for, or else the float one."""
    variants = _variants(files)
    names = listed(sorted(variants), 30)
    if asked is not None:
        if asked not in variants:
            raise MixQError(f"{origin} has no variant '{asked}'. Its variants are {names}.")
        return variants[asked]
    if len(variants) == 1:
        return next(iter(variants.values()))
    floats = [name for name in variants if not _QUANTIZED.search(name)]
    best = next(filter(None, ([name for name in floats if re.fullmatch(p, name)] for p in _PREFERRED)), [])
    if len(best) != 1:
        raise MixQError(f"{origin} has several models: choose one with --variant NAME. They are {names}.")
    others = listed(sorted(variants.keys() - best), 30)
    announce(f"{origin}: taking {', '.join(variants[best[0]].values())}. --variant chooses another: {others}.")
    return variants[best[0]]


def split_name(file: str) -> tuple[str, str]:
    """Return a file's name without its variant, and that variant, which may be empty."""
    path = PurePosixPath(file)
    match = _FILE.fullmatch(path.stem)
    return (f"{match[1]}.onnx", match[2] or "") if match else (path.name, path.stem)


def _variants(files: Iterable[str]) -> dict[str, Graphs]:
    found: dict[tuple[str, str], Graphs] = {}
    for file in sorted(files):
        name, suffix = split_name(file)
        found.setdefault(("/".join(file.split("/")[:-1]), suffix), {})[name] = file
    top_has_graphs = any(not folder for folder, _ in found)
    return {
        "/".join(filter(None, ("" if folder == "onnx" and not top_has_graphs else folder, suffix))) or DEFAULT: graphs
        for (folder, suffix), graphs in found.items()
    }
