"""Taking the paths of the exporting machine out of a model, since they tell of its users and its layout."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from onnx import ModelProto

from mixq_onnx.graph.walk import all_tensors, assign, model_graphs, model_nodes

# The frames of Python, which the dynamo exporter records, and those of TorchScript.
_STACK_TRACE = re.compile(r'File "[^"\n]+", line \d+|\.py\(\d+\): ')
# Names of nodes look like paths too, so a path has to start in a usual folder or end with an extension.
_USUAL_FOLDERS = (
    "home|Users|root|tmp|var|usr|opt|mnt|media|srv|data|scratch|work|workspaces?|content|app|Volumes|private|projects?"
    "|nfs|gpfs|lustre|fsx|cluster|nix|kaggle|builds?|github"
)
_START = r"(?:file://|~)?/(?!/)|file:///|[A-Za-z]:[\\/]|\\\\(?=\w+\\)"
_PATH = re.compile(
    rf"""(?<=["'])(?:{_START})[^"'\n]+(?=["'])|\A(?:{_START})[^"'\n]+\Z|(?<![\w/\\.:>)\]-])(?:{_START})[^\s"',;)\]]+"""
)
_SURELY_LOCAL = re.compile(rf"[^/]|/(?:{_USUAL_FOLDERS})/|/[^/]+/.*\.(?!weight|bias)[a-z]{{2,11}}(?::\d+|\.)?$")
_SAVED_PATH = re.compile(rb'("(?:_?name_or_path|\w+_file)"\s*:\s*)"(?:/|~/|[A-Za-z]:[\\/])(?:[^"\\]|\\.)*"')


def remove_local_paths(proto: ModelProto) -> None:
    """Drop the stack traces from all doc strings and metadata, and put "<path>" for any other local path in them."""
    names = {name for node in model_nodes(proto) for name in (node.name, *node.input, *node.output)}
    for part in _described_parts(proto):
        if part.doc_string:
            part.doc_string = _cleaned(part.doc_string, names)
        if entries := getattr(part, "metadata_props", ()):
            if any(map(_is_stack_trace, entries)):
                assign(entries, [entry for entry in entries if not _is_stack_trace(entry)])
            for entry in entries:
                if not entry.key.startswith("mixq."):  # Ours name nodes that the graph no longer has.
                    entry.value = _cleaned(entry.value, names)


def _is_stack_trace(entry: Any) -> bool:
    return entry.key.endswith("stack_trace")


def _described_parts(proto: ModelProto) -> Iterator[Any]:
    yield proto
    for graph in model_graphs(proto):
        yield from (graph, *graph.input, *graph.output, *graph.value_info)
    for function in proto.functions:
        yield from (function, *function.value_info, *function.attribute_proto)
    for node in model_nodes(proto):
        yield from (node, *node.attribute)
    yield from all_tensors(proto)


def _cleaned(text: str | bytes, names: Collection[str]) -> str:
    if isinstance(text, bytes):  # Protobuf gives bytes for text that is not UTF-8.
        text = text.decode(errors="replace")
    if _STACK_TRACE.search(text):
        return ""
    if "/" not in text and "\\" not in text:
        return text
    return _PATH.sub(lambda path: "<path>" if _SURELY_LOCAL.match(path[0]) and path[0] not in names else path[0], text)


def settings_without_paths(content: bytes) -> bytes:
    """Empty the fields in which `transformers` notes where it loaded a model or a tokenizer from. All else stays."""
    return _SAVED_PATH.sub(lambda found: found[1] + (b"null" if b'_file"' in found[1] else b'""'), content)
