"""The record of which files in a folder are ours, and which model they came from. docs/format.md has the format."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, Self

from mixq_onnx.graph.save import is_data_file
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import naming, write_json
from mixq_onnx.support.version import WRITTEN_BY

MANIFEST = "mixq_manifest.json"
_VERSION = 1


@dataclass(frozen=True)
class Origin:
    """The model that an output came from."""

    name: str
    """What messages call it: its name on the hub, or the last part of its path."""
    marks: tuple[str, ...]
    """Digests of its contents and of its place. Two models are the same if they share one."""

    def is_same_model(self, other: "Origin") -> bool:
        return not set(self.marks).isdisjoint(other.marks)


@dataclass(frozen=True)
class Stamp:
    """What a file was like when we wrote it."""

    bytes: int
    sha256: str | None
    """None where the size has to do, as for external weights, whose name has their digest already."""

    @classmethod
    def of(cls, file: Path) -> Self:
        return cls(file.stat().st_size, None if is_data_file(file.name) else file_digest(file))


@dataclass(frozen=True)
class Output:
    """The files that one run wrote."""

    command: str
    model: Origin
    files: Mapping[str, Stamp]


def file_digest(file: Path) -> str:
    with naming(file, "be read"), file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def digests(files: Iterable[Path]) -> list[str]:
    """Read several files at once, as one core hashes more slowly than a disk reads."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(file_digest, files))


def mark(*parts: object) -> str:
    """Return a short digest of values that JSON can hold."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


def read_manifest(folder: Path) -> list[Output]:
    """Return the outputs that a folder records, or none if it has no manifest."""
    file = folder / MANIFEST
    if not file.exists():
        return []
    try:
        with naming(file, "be read"):
            content = json.loads(file.read_bytes())
        if content["version"] > _VERSION:
            raise MixQError(f"{file} has version {content['version']}, from a later release: upgrade mixq-onnx")
        return [_parse_output(entry) for entry in content["outputs"]]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise MixQError(f"{file} is damaged, or is no manifest of ours ({error!r}): move it away") from error


def _parse_output(entry: Any) -> Output:
    files = {name: Stamp(int(stamp["bytes"]), stamp["sha256"]) for name, stamp in entry["files"].items()}
    for name in files:
        if not is_inside(name):
            raise ValueError(f"{name} is not inside the folder")
    return Output(entry["command"], Origin(entry["model"]["name"], tuple(map(str, entry["model"]["marks"]))), files)


def is_inside(name: str) -> bool:
    """Return whether a name stays inside its folder, on any system."""
    path = PureWindowsPath(name)
    return bool(PurePosixPath(name).parts) and not path.anchor and ".." not in path.parts and "\0" not in name


def write_manifest(folder: Path, outputs: Sequence[Output]) -> None:
    write_json(folder / MANIFEST, {"version": _VERSION, **WRITTEN_BY, "outputs": [*map(asdict, outputs)]})


def is_graph(name: str) -> bool:
    return name.lower().endswith(".onnx")


def recorded_files(folder: Path) -> list[str]:
    return [name for output in read_manifest(folder) for name in output.files]
