"""Compiled kernels, native libraries and tuned tactics between runs. Every entry has a checksum."""

import hashlib
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import atomic_write, check_writable

_log = logging.getLogger("mixq_onnx")


def folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mixq-onnx")
    return Path(os.environ.get("MIXQ_CACHE_DIR") or default)


def read(name: str) -> bytes | None:
    """Return an entry, or None if it is missing or damaged."""
    with suppress(OSError):
        entry = (folder() / name).read_bytes()
        if entry[:32] == hashlib.sha256(entry[32:]).digest():
            return entry[32:]
    return None


def write(name: str, content: bytes) -> None:
    try:
        with atomic_write(folder() / name) as file:
            file.write(hashlib.sha256(content).digest() + content)
    except MixQError as error:
        _log.warning("Not cached (set MIXQ_CACHE_DIR to a folder with room): %s", error)


def cached(name: str, make: Callable[[], bytes]) -> bytes:
    """Return an entry. One that is missing or damaged is made again."""
    if (content := read(name)) is None:
        write(name, content := make())
    return content


def cached_file(name: str, make: Callable[[], bytes]) -> Path:
    """Return the path of an entry that has to be a plain file, as a library does. Its checksum lies beside it."""
    path = writable_folder() / name
    checksum = path.with_suffix(".sha256")
    with suppress(OSError):
        if checksum.read_bytes() == hashlib.sha256(path.read_bytes()).digest():
            return path
    content = make()
    for target, data in ((path, content), (checksum, hashlib.sha256(content).digest())):
        with atomic_write(target) as file:
            file.write(data)
    return path


def writable_folder() -> Path:
    """Return the cache's folder, or if that can't be written, one that lasts as long as this process."""
    try:
        check_writable(folder().absolute() / "entry")
    except MixQError as error:
        return Path(_temporary_folder(str(error)).name)
    return folder().absolute()


@cache
def _temporary_folder(reason: str) -> TemporaryDirectory:
    _log.warning("Not cached (set MIXQ_CACHE_DIR to a folder with room): %s", reason)
    return TemporaryDirectory(prefix="mixq-cache-", ignore_cleanup_errors=True)
