"""Folders of pictures, WAV files or texts, which may have a folder for each class."""

import os
from pathlib import Path

from mixq_onnx.data.feeds import Record
from mixq_onnx.support.errors import MixQError

PICTURES, SOUNDS, TEXTS = "pictures", "WAV files", "texts"
KINDS = {
    **dict.fromkeys((".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff"), PICTURES),
    ".wav": SOUNDS,
    ".txt": TEXTS,
}
_DEEPEST = 3


def collected_files(path: Path) -> dict[str, list[Path]]:
    """Return the files of each kind in a folder and below it, in name order and without hidden ones."""
    found: dict[str, list[Path]] = {}
    for folder, inner, names in os.walk(path, followlinks=True):
        is_deepest = len(Path(folder).relative_to(path).parts) >= _DEEPEST
        inner[:] = [] if is_deepest else sorted(name for name in inner if not name.startswith((".", "__MACOSX")))
        for file in (Path(folder, name) for name in sorted(names) if name[0] != "."):
            if kind := KINDS.get(file.suffix.lower()):
                found.setdefault(kind, []).append(file)
    return found


def collection(folder: Path, wanted: str | None = None) -> tuple[str | None, list[Record]]:
    """Return the kind of a folder's files, and a record for each. Texts beside pictures or sounds are no samples."""
    found = {kind: files for kind, files in collected_files(folder).items() if wanted in (None, kind)}
    if PICTURES in found and SOUNDS in found:
        raise MixQError(f"{folder}: holds both {PICTURES} and {SOUNDS}. Keep the samples in a folder of their own.")
    kind = next((kind for kind in (PICTURES, SOUNDS, TEXTS) if kind in found), None)
    files = found[kind] if kind else []
    return kind, [Record(str(file), label=_class_of(file.relative_to(folder))) for file in files]


def _class_of(file: Path) -> str | None:
    return file.parts[0] if len(file.parts) > 1 else None
