"""Reading a user's file, and turning a reader's failure into a message."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import Any

from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.extras import needing_extra

# What NumPy, json and the decompressors raise for a damaged file. RuntimeError covers encryption and deep nesting.
_DAMAGE = (
    *(ValueError, EOFError, OverflowError, RuntimeError, SyntaxError, TokenError),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError),
)


@contextmanager
def reading(origin: object, kind: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MixQError(f"{origin}: {error.strerror or error}") from error
    except _DAMAGE as error:
        raise MixQError(f"{origin}: can't be read as {kind}: {error}") from error


def _open_zstandard(path: Path) -> Any:
    with needing_extra("data", f"{path}: reading Zstandard"):
        import pyarrow
    return pyarrow.input_stream(path, compression="zstd")


_DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstandard,
}
COMPRESSED = tuple(_DECOMPRESSORS)


def format_suffix(path: Path) -> str:
    """Return the suffix that tells a file's format, which is `.csv` for `train.CSV.gz`."""
    return Path(path.stem if path.suffix.lower() in COMPRESSED else path.name).suffix.lower()


def stream_text(path: Path, size: int | None = None) -> Iterator[str]:
    """Yield a file's lines, or pieces of `size` characters. Each kind of line ending becomes a newline."""
    open_bytes = _DECOMPRESSORS.get(path.suffix.lower(), partial(open, mode="rb"))
    with reading(path, "UTF-8 text"), io.TextIOWrapper(open_bytes(path), "utf-8-sig") as file:
        try:
            for text in file if size is None else iter(partial(file.read, size), ""):
                if "\0" in text:
                    raise ValueError("it contains NUL characters. If it is text, save it as UTF-8.")
                yield text
        except UnicodeDecodeError as error:  # Its own message counts from the start of a buffer.
            around = error.object[max(error.start - 20, 0) : error.end + 20]
            raise ValueError(f"it has the bytes {around!r}. If it is text, save it as UTF-8.") from error


def read_text(path: Path) -> str:
    return "".join(stream_text(path))


def tidy(document: str) -> str:
    """Blank lines and white space at a line's end are accidents of editing. Indentation may be content."""
    if "\n" not in document:
        return document.rstrip()
    return "\n".join(line.rstrip() for line in document.split("\n") if line.strip())
