"""This module names the extra that provides a missing package."""

from collections.abc import Iterator
from contextlib import contextmanager

from mixq_onnx.support.errors import MixQError


@contextmanager
def needing_extra(extra: str, subject: str = "this") -> Iterator[None]:
    """Report a failed import as "SUBJECT needs PACKAGE", with the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MixQError(f"{subject} needs {error.name}: install mixq-onnx with its `{extra}` extra") from error
