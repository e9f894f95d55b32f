"""Telling a folder's model from our own outputs that lie in the same folder, such as checkpoint/int8/."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from mixq_onnx.sources.variants import split_name
from mixq_onnx.storage.manifest import MANIFEST, is_graph, recorded_files
from mixq_onnx.storage.unrecorded import quantized_graph
from mixq_onnx.support.choices import announce
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.wording import listed


def eligible_graphs(folder: Path, files: Sequence[str], has_checkpoint: bool, quantized: bool) -> list[str]:
    """Return the graphs that a local folder may stand for. None at all means that it stands for its checkpoint.

    `quantized` says that the caller wants an output. Otherwise one is taken only from a folder that has no source.
    """
    graphs = [file for file in files if is_graph(file)]
    recorded = {*recorded_files(folder)}
    own = [file for file in graphs if file in recorded]
    for inner in (PurePosixPath(file).parent for file in files if file.endswith(f"/{MANIFEST}")):
        recorded |= {str(inner / name) for name in recorded_files(folder / inner)}
    outputs = [file for file in graphs if file in recorded or quantized_graph(folder / file) is not None]
    sources = [file for file in graphs if file not in outputs]
    direct = own or [file for file in outputs if str(PurePosixPath(file).parent) in (".", "onnx")]
    if quantized:
        return _with_float_parts(direct, sources) or sources or outputs
    if sources or has_checkpoint:
        if _is_one_model(direct, sources):
            return [*direct, *sources]
        if outputs:
            announce(f"{folder}: passing over {listed(outputs)}, which mixq wrote.")
        return sources
    if outputs and not direct:
        raise MixQError(
            f"{folder} has no source model, but only {listed(outputs)}, which mixq wrote. "
            "If that is meant, name it or its own folder."
        )
    return direct


def _variant(file: str) -> tuple[PurePosixPath, str]:
    return PurePosixPath(file).parent, split_name(file)[1]


def _with_float_parts(outputs: Sequence[str], sources: Sequence[str]) -> list[str]:
    """Add the float graphs that belong to the same model, as an encoder does of which only the decoder is quantized."""
    variants = set(map(_variant, outputs))
    return [*outputs, *(file for file in sources if _variant(file) in variants)]


def _is_one_model(outputs: Sequence[str], sources: Sequence[str]) -> bool:
    return bool(outputs and sources) and len({*map(_variant, (*outputs, *sources))}) == 1
