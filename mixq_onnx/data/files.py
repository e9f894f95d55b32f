"""Turning a reader's failure into a message."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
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
