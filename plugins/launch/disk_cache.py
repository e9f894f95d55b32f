"""Compiled kernels and tuned tactics between runs. An entry starts with its own checksum."""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from mixq_onnx.errors import MixQError
from mixq_onnx.files import atomic_write

_log = logging.getLogger("mixq_onnx")


def folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mixq-onnx")
    return Path(os.environ.get("MIXQ_CACHE_DIR") or default)


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """A missing or damaged entry is made again."""
    path = folder() / name
    with suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == hashlib.sha256(entry[32:]).digest():
            return entry[32:]
    content = make()
    try:
        with atomic_write(path) as file:
            file.write(hashlib.sha256(content).digest() + content)
    except MixQError as error:
        _log.warning("Not cached (set MIXQ_CACHE_DIR to a folder with room): %s", error)
    return content
