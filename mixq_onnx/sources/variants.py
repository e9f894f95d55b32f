"""Telling apart the variants of one model, such as fp32, fp16 and INT8, by the names that exporters give files."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import PurePosixPath

from mixq_onnx.support.choices import announce
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.wording import listed

DEFAULT = "default"
EMBEDDER = "embed_tokens.onnx"

# A graph's usual name, and then the variant's.
_FILE = re.compile(
    r"(decoder_model_merged|decoder_with_past_model|decoder_model|encoder_model|embed_tokens|(?:vision|audio)_encoder"
    r"|model|encoder|decoder)(?:[_.-](.+))?"
)
_QUANTIZED = re.compile(r"int\d|(?<![a-z])q\d|quant|bnb|mixq|fp[48]|awq|gptq", re.IGNORECASE)
_PREFERRED = (DEFAULT, "onnx", ".*fp32.*", "fp16", ".*fp16.*", ".*")

Graphs = dict[str, str]
"""The path of each graph in its repository, by its name without the variant's."""


def choose_variant(
    files: Iterable[str], asked: str | None, origin: str, named: Mapping[str, Sequence[str]] | None = None
) -> Graphs:
    """Return the variant that was asked for, or else the float one.

    `named` has the graphs that each folder's configuration names, which are one model whatever they are called.
    """
    variants = _variants(sorted(files), named or {})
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


def _variants(files: Sequence[str], named: Mapping[str, Sequence[str]]) -> dict[str, Graphs]:
    found: dict[tuple[str, str], Graphs] = {}
    for folder, names in named.items():
        graphs = {name: str(PurePosixPath(folder, name)) for name in names}
        if len({(_folder(name), split_name(name)[1]) for name in names}) > 1 or any("/" in name for name in names):
            found[folder, ""] = graphs
    configured, taken = {*found}, {file for graphs in found.values() for file in graphs.values()}
    for file in (file for file in files if file not in taken):
        folder, (name, suffix) = _folder(file), _split_among(file, files)
        place = (folder, PurePosixPath(file).stem) if (folder, suffix) in configured else (folder, suffix)
        found.setdefault(place, {})[name] = file
    for (folder, _), graphs in found.items():
        if EMBEDDER in (default := found.get((folder, ""), {})):
            graphs |= _lacking(graphs, default)
    top_has_graphs = any(not folder for folder, _ in found)
    return {
        "/".join(filter(None, ("" if folder == "onnx" and not top_has_graphs else folder, suffix))) or DEFAULT: graphs
        for (folder, suffix), graphs in found.items()
    }


def _folder(file: str) -> str:
    return file.rpartition("/")[0]


def _split_among(file: str, files: Collection[str]) -> tuple[str, str]:
    """Beside `embed_tokens`, a file with no usual name is one more part of the model, such as its projector."""
    path = PurePosixPath(file)
    beside = [split_name(other) for other in files if _folder(other) == _folder(file)]
    if _FILE.fullmatch(path.stem) or not any(name == EMBEDDER for name, _ in beside):
        return split_name(file)
    suffixes = "|".join(re.escape(suffix) for name, suffix in beside if suffix and _FILE.fullmatch(name[:-5]))
    match = re.fullmatch(rf"(.+?)[_.-]({suffixes}|(?:b?fp|u?int|q|bnb)\d\w*|quantized)", path.stem)
    return (f"{match[1]}.onnx", match[2]) if match else (path.name, "")


def _lacking(graphs: Graphs, default: Graphs) -> Graphs:
    """Return the default's parts that a variant has no file for. Of the forms of a decoder, one is enough."""
    has_decoder = any(name.startswith("decoder") for name in graphs)
    return {x: file for x, file in default.items() if x not in graphs and not (has_decoder and x.startswith("decoder"))}
