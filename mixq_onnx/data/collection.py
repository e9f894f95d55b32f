"""Folders of pictures, WAV files or texts, which may have a folder for each class."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from mixq_onnx.data.feeds import Record
from mixq_onnx.data.files import COMPRESSED, format_suffix
from mixq_onnx.support.choices import announce
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.wording import counted, listed

PICTURES, SOUNDS, TEXTS = "pictures", "WAV files", "texts"
_KINDS = {
    **dict.fromkeys((".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif", ".tif", ".tiff"), PICTURES),
    ".wav": SOUNDS,
    ".txt": TEXTS,
}
_UNDECODED = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")  # Pillow recognizes these, but needs other programs.
_DEEPEST = 3


def kind_of(file: Path) -> str | None:
    """Return what a file holds, by its suffix."""
    suffix = file.suffix.lower()
    if suffix in COMPRESSED:
        return TEXTS if format_suffix(file) == ".txt" else None
    return _KINDS.get(suffix) or (PICTURES if suffix in _picture_suffixes() else None)


@cache
def _picture_suffixes() -> set[str]:
    try:
        from PIL import Image
    except ModuleNotFoundError:  # The commonest are known without it, and reading one asks for it.
        return set()
    return {suffix for suffix, form in Image.registered_extensions().items() if form in {*Image.OPEN} - {*_UNDECODED}}


def _visible_files(path: Path) -> Iterator[Path]:
    for folder, inner, names in os.walk(path, followlinks=True):
        is_deepest = len(Path(folder).relative_to(path).parts) >= _DEEPEST
        inner[:] = [] if is_deepest else sorted(name for name in inner if not name.startswith((".", "__MACOSX")))
        yield from (Path(folder, name) for name in sorted(names) if name[0] != ".")


def collected_files(path: Path) -> dict[str, list[Path]]:
    """Return the files of each kind in a folder and below it, in name order and without hidden ones."""
    found: dict[str, list[Path]] = {}
    for file in _visible_files(path):
        if kind := kind_of(file):
            found.setdefault(kind, []).append(file)
    return found


def collection(folder: Path, wanted: str | None = None) -> tuple[str | None, list[Record]]:
    """Return the kind of a folder's files, and a record for each. Texts beside pictures or sounds are no samples."""
    found = {kind: files for kind, files in collected_files(folder).items() if wanted in (None, kind)}
    if PICTURES in found and SOUNDS in found:
        raise MixQError(f"{folder}: holds both {PICTURES} and {SOUNDS}. Keep the samples in a folder of their own.")
    kind = next((kind for kind in (PICTURES, SOUNDS, TEXTS) if kind in found), None)
    files = found[kind] if kind else []
    # Where a kind is wanted, the files of the others are for the model's other graphs.
    used = {PICTURES, SOUNDS, TEXTS} if wanted else {kind}
    if files and (rest := [str(x.relative_to(folder)) for x in _visible_files(folder) if kind_of(x) not in used]):
        announce(f"{folder}: only {kind} are read. Left out: {counted(len(rest), 'file')}, {listed(rest, 3)}.")
    return kind, [Record(str(file), label=_class_of(file.relative_to(folder))) for file in files]


def _class_of(file: Path) -> str | None:
    return file.parts[0] if len(file.parts) > 1 else None
