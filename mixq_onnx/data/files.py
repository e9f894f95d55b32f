"""Reading a user's file, and turning a reader's failure into a message."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

from mixq_onnx.support.errors import MixQError

# What NumPy, zipfile and json raise for a damaged file. RuntimeError covers encrypted archives and deep nesting.
_DAMAGE = (ValueError, EOFError, OverflowError, RuntimeError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error)


@contextmanager
def reading(origin: object, kind: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MixQError(f"{origin}: {error.strerror or error}") from error
    except _DAMAGE as error:
        raise MixQError(f"{origin}: can't be read as {kind}: {error}") from error


def read_text(path: Path) -> str:
    with reading(path, "UTF-8 text"):
        text = path.read_text(encoding="utf-8-sig")
    if "\0" in text:
        raise MixQError(f"{path}: can't be read as UTF-8 text: it contains NUL characters")
    return text


def tidy(document: str) -> str:
    """Blank lines and white space at a line's end are accidents of editing. Indentation may be content."""
    return "\n".join(line.rstrip() for line in document.replace("\r\n", "\n").split("\n") if line.strip())
