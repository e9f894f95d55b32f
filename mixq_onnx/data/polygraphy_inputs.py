"""Polygraphy's two ways to supply inputs: saved JSON, and a script that defines `load_data`."""

import base64
import io
import itertools
import json
import runpy
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mixq_onnx.data.arrays import read_npy
from mixq_onnx.data.feeds import Sample
from mixq_onnx.data.files import reading
from mixq_onnx.data.inputs import Input
from mixq_onnx.data.json_stream import json_values
from mixq_onnx.data.streams import spooled_samples
from mixq_onnx.support.errors import MixQError


def holds_text(path: Path) -> bool:
    """Return whether a JSON file's first record has a string or a list of messages, and so is no feed."""
    try:
        first = next(json_values(path), None)
    except MixQError:
        return False  # Reading it as feeds reports the damage.
    if not isinstance(first, dict) or "polygraphy_class" in first:
        return isinstance(first, str)
    return any(isinstance(x, str) or (isinstance(x, list) and x and isinstance(x[0], dict)) for x in first.values())


def json_samples(path: Path, inputs: Sequence[Input]) -> list[Sample]:
    """Polygraphy's own decoder is not used: it imports PyTorch, unpickles its tensors and has no size limit."""

    def decode(entry: dict[str, Any]) -> Any:
        kind = entry.get("polygraphy_class")
        if kind == "ndarray":
            return read_npy(io.BytesIO(base64.b64decode(str(entry.get("array")), validate=True)), str(path))
        if kind is not None:
            raise MixQError(f"{path}: holds a Polygraphy {kind}, where inputs saved as NumPy arrays were expected")
        return entry

    with reading(path, "JSON"):
        content = json.loads(path.read_bytes(), object_hook=decode)
    return spooled_samples(content if isinstance(content, list) else [content], inputs, str(path))


def script_samples(path: Path, function: str, inputs: Sequence[Input], limit: int | None) -> list[Sample]:
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)  # As when Python runs the script, it may import its neighbours.
    try:
        return spooled_samples(itertools.islice(_run(path, function), limit), inputs, str(path))
    finally:
        sys.path.remove(folder)


def _run(path: Path, function: str) -> Iterator[Any]:
    try:
        if load := runpy.run_path(str(path)).get(function):
            yield from load()
    except (Exception, SystemExit) as error:
        raise MixQError(f"{path}: the script failed with {type(error).__name__}: {error}") from error
    if not load:
        raise MixQError(f"{path}: defines no function '{function}'. Name another as {path.name}:FUNCTION.")
