"""Writing a file so that it is always whole: the old one or the new one."""

import json
import os
import secrets
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mixq_onnx.errors import MixQError

StrPath = str | os.PathLike[str]


@contextmanager
def naming(subject: object, action: str) -> Iterator[None]:
    """Report the system's refusals, such as a full disk, as "SUBJECT: can't ACTION: cause"."""
    try:
        yield
    except OSError as error:
        raise MixQError(f"{subject}: can't {action}: {error.strerror or error}") from error


def check_writable(path: StrPath, sources: Iterable[StrPath] = ()) -> None:
    """Refuse, before long work, a path that can't be written or that is one of the `sources` under any name."""
    path = Path(path)
    with naming(path, "write"):
        if path.exists():
            if not path.is_file():
                raise MixQError(
                    f"{path} is {'a folder' if path.is_dir() else 'not a plain file'}; name a file to write"
                )
            for source in sources:
                if Path(source).exists() and path.samefile(source):
                    raise MixQError(f"{path}: the output would overwrite the input {source}; choose another path")
        folder = existing_folder(path)
        if not folder.is_dir():
            raise MixQError(f"{path}: can't write: {folder} is not a folder")
        with suppress(FileNotFoundError):
            _draft_name(folder / path.name).stat()  # fails otherwise if that name is too long
        if not os.access(folder, os.W_OK):
            raise MixQError(f"{path}: can't write: the folder {folder} is read-only")


def existing_folder(path: Path) -> Path:
    """The nearest parent of `path` that exists."""
    return next(parent for parent in path.absolute().parents if parent.exists())


@contextmanager
def only_writer(path: Path) -> Iterator[None]:
    """Wait for other writers of `path`. The lock is its folder, so it leaves no file and holds between containers."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":  # which can't lock a folder, but removes a lock file on release
        from filelock import FileLock

        with FileLock(path.with_name(f".{path.name}.lock")):
            yield
    else:
        import fcntl

        folder = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        finally:
            os.close(folder)


@contextmanager
def draft(path: Path) -> Iterator[Path]:
    """A fresh name beside `path`. Whatever still has that name afterwards is removed."""
    with naming(path, "write"):
        path.parent.mkdir(parents=True, exist_ok=True)
        name = _draft_name(path)
        try:
            yield name
        finally:
            name.unlink(missing_ok=True)


def _draft_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(8)}.tmp")


@contextmanager
def durable(path: Path) -> Iterator[BinaryIO]:
    """Create a file whose bytes are on the disk when the block ends, so that a rename can't outrun them."""
    with path.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """A binary file that replaces `path` when the block ends without an error. Missing folders are made."""
    check_writable(path)
    with draft(Path(path)) as name:
        with durable(name) as file:
            yield file
        name.replace(path)


def write_json(path: StrPath, value: object) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")
