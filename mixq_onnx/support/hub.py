"""This module fetches files from the Hugging Face Hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mixq_onnx.support.errors import MixQError


def is_repository_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name))


def download(repository: str, filename: str, revision: str | None = None) -> Path:
    """Return the file's place in the local cache."""
    import huggingface_hub

    with _asking(f"{repository}: can't fetch {filename} from the Hugging Face Hub"):
        return Path(huggingface_hub.hf_hub_download(repository, filename, revision=revision))


def file_names(repository: str, revision: str | None = None) -> list[str]:
    """List a repository's files, or with HF_HUB_OFFLINE=1 those that are in the cache."""
    import huggingface_hub
    from huggingface_hub import constants

    with _asking(f"{repository}: no such file or folder, and the Hugging Face Hub doesn't give it either"):
        if not constants.HF_HUB_OFFLINE:
            return list(huggingface_hub.list_repo_files(repository, revision=revision))
        folder = Path(huggingface_hub.hf_hub_download(repository, "config.json", revision=revision)).parent
        return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]


@contextmanager
def _asking(failure: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise MixQError(f"{failure}: {cause}") from error
