"""This module writes files safely: no input is overwritten, and the old file or the new one is always whole."""

import json
import os
import secrets
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mixq_onnx.support.errors import MixQError

StrPath = str | os.PathLike[str]
TOKEN = "[0-9a-f]" * 16
"""The pattern of the digits in the name of a draft or of a data file."""


@contextmanager
def naming(subject: object, action: str) -> Iterator[None]:
    """Report the system's refusals, such as a full disk, as "SUBJECT: can't ACTION: cause"."""
    try:
        yield
    except OSError as error:
        raise MixQError(f"{subject}: can't {action}: {error.strerror or error}") from error


def refuse_lfs_pointer(path: Path) -> None:
    with naming(path, "be read"), path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise MixQError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull`")


def output_file(output: StrPath, model_files: Sequence[Path], suffix: str = ".onnx") -> Path:
    """Return the file that `-o` means. A path that ends with a slash is a folder, for a file named after the model."""
    stem = model_files[0].stem if model_files else "model"
    return Path(output, stem + suffix) if names_a_folder(output) else Path(output)


def check_outputs(outputs: Iterable[StrPath | None], inputs: Iterable[StrPath] = ()) -> None:
    """Refuse outputs that can't be written, or that would overwrite an input or each other under any name.

    A command calls this once, before its long work, with every file that it will write and every file that it reads:

        output = output_file(output, model.files)  # only for -o, which may name a folder
        check_outputs([output, json_path], [*model.files, *data_files(data, tokenizer)])

    An output of None is skipped. Pass what the user typed, and declare such an option as `str` in Typer: a `Path`
    has lost the slash that tells a folder from a file.
    """
    sources = {source: resolved(source) for source in inputs}
    earlier: dict[StrPath, Path] = {}
    for output in (output for output in outputs if output is not None):
        with naming(output, "write"):
            _check_place(output)
            target = resolved(output)
            for source, real in sources.items():
                if _same_file(target, real):
                    raise MixQError(f"{output}: the output would overwrite the input {source}; choose another path")
            for other, real in earlier.items():
                if _same_file(target, real):
                    raise MixQError(f"{output}: two outputs have the same path, as this and {other} name the same file")
                if target.is_relative_to(real) or real.is_relative_to(target):
                    raise MixQError(f"{output} and {other}: one output would have to be the other's folder")
        earlier[output] = target


def check_writable(path: StrPath, sources: Iterable[StrPath] = ()) -> None:
    """Guard a command's only output, as `check_outputs` does."""
    check_outputs([path], sources)


def resolved(path: StrPath) -> Path:
    """Return the file that a path reaches once its missing folders are made. Links are followed, even dangling ones."""
    return Path(os.path.realpath(path))


def existing_folder(path: Path) -> Path:
    """Return the nearest folder that exists above the file that `path` reaches."""
    return _existing_parent(resolved(path))


def _existing_parent(path: Path) -> Path:
    return next(parent for parent in path.absolute().parents if parent.exists())


def names_a_folder(path: StrPath) -> bool:
    return os.fspath(path) != "" and os.path.basename(path) in ("", ".")


def _same_file(first: Path, second: Path) -> bool:
    return first == second or (first.exists() and second.exists() and first.samefile(second))


def _check_place(path: StrPath) -> None:
    target = resolved(path)
    if names_a_folder(path) or target.is_dir():
        raise MixQError(f"{path} is a folder; name a file to write")
    if Path(path).exists() and not Path(path).is_file():
        raise MixQError(f"{path} is not a plain file; name a file to write")
    for folder in (_existing_parent(Path(path)), _existing_parent(target)):
        if not folder.is_dir():
            raise MixQError(f"{path}: can't write: {folder} is not a folder")
    for probe in (target, draft_name(folder / target.name)):
        with suppress(FileNotFoundError):
            probe.stat()  # fails otherwise if links form a loop, or if the name is too long
    if not os.access(folder, os.W_OK):
        raise MixQError(f"{path}: can't write: the folder {folder} is read-only")


@contextmanager
def only_writer(path: Path) -> Iterator[None]:
    """Wait for other writers of `path`. The lock is its folder, so it leaves no file and holds between containers."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked(path.parent):
        yield


@contextmanager
def locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """Hold a folder's lock, which ends with the process. Without `wait`, a lock that is taken raises an OSError."""
    if sys.platform == "win32":  # which can't lock a folder, but removes a lock file on release
        from filelock import FileLock

        with FileLock(folder.absolute().with_name(f".{folder.absolute().name}.lock"), timeout=-1 if wait else 0):
            yield
    else:
        import fcntl

        descriptor = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            yield
        finally:
            os.close(descriptor)


@contextmanager
def draft(path: Path, subject: object = None) -> Iterator[Path]:
    """Yield a fresh name beside the file that `path` reaches, and remove whatever still has that name afterwards.

    A failure is reported under `subject`, or else under `path`.
    """
    with naming(subject or path, "write"):
        target = resolved(path)
        for folder in (target.parent, path.parent):  # "new/../file" opens only once "new" exists
            folder.mkdir(parents=True, exist_ok=True)
        name = draft_name(target)
        try:
            yield name
        finally:
            name.unlink(missing_ok=True)


def draft_name(path: Path) -> Path:
    return path.with_name(f".{path.name}.{secrets.token_hex(8)}.tmp")


@contextmanager
def durable(path: Path, like: StrPath) -> Iterator[BinaryIO]:
    """Create a file whose bytes are on the disk when the block ends, so that a rename can't outrun them.

    It has the permissions of `like` from its first byte on, if that file exists.
    """
    with path.open("xb") as file:
        copy_permissions(like, path)
        yield file
        file.flush()
        os.fsync(file.fileno())


def copy_permissions(old: StrPath, new: Path) -> None:
    with suppress(FileNotFoundError):
        status = os.stat(old)
        if sys.platform != "win32":
            with suppress(OSError):  # only root may give a file away
                os.chown(new, -1, status.st_gid)
                os.chown(new, status.st_uid, -1)
        if new.stat().st_mode != status.st_mode:  # a file system without modes refuses any change
            shutil.copymode(old, new)


@contextmanager
def replacing(path: StrPath) -> Iterator[Path]:
    """Yield a name for a library to write to. That file replaces `path` when the block ends without an error.

    Missing folders are made, a link is followed, and an overwritten file keeps its permissions.
    """
    check_writable(path)
    with draft(Path(path)) as name:
        yield name
        copy_permissions(path, name)
        name.replace(resolved(path))


@contextmanager
def atomic_write(path: StrPath) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` as `replacing` describes."""
    with replacing(path) as name, durable(name, like=path) as file:
        yield file


def write_json(path: StrPath, value: object) -> None:
    with atomic_write(path) as file:
        file.write(json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")
