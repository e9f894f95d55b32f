"""Turning a reader's failure into a message, and room for unpacked samples."""

import itertools
import shutil
import tempfile
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

from mixq_onnx.errors import MixQError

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


class Scratch:
    """A temporary folder that lasts as long as any sample refers to this object."""

    def __init__(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="mixq-data-"))
        self._numbers = itertools.count()
        weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)

    def new_file(self, suffix: str) -> Path:
        return self._folder / f"{next(self._numbers)}{suffix}"
