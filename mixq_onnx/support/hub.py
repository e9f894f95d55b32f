"""This module fetches files from the Hugging Face Hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.files import atomic_write

_ABSENT = "no such file or folder, and the Hugging Face Hub doesn't give it either"


def is_repository_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name))


def commit_of(repository: str, revision: str | None = None) -> str:
    """Return the commit that a branch or a tag stands for now. Files fetched by it belong together."""
    import huggingface_hub
    from huggingface_hub import constants
    from huggingface_hub.file_download import repo_folder_name

    revision = revision or constants.DEFAULT_REVISION
    with _asking(repository, _ABSENT):
        if constants.HF_HUB_OFFLINE:
            return _cached_folder(repository, revision).name
        commit = str(huggingface_hub.model_info(repository, revision=revision).sha)
    if commit != revision:
        # Offline, a branch is looked up in this file, which a download by commit doesn't write.
        ref = Path(constants.HF_HUB_CACHE, repo_folder_name(repo_id=repository, repo_type="model"), "refs", revision)
        with suppress(OSError, MixQError):  # A cache may be read-only.
            ref.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(ref) as file:
                file.write(commit.encode())
    return commit


def download(repository: str, filename: str, revision: str | None = None) -> Path:
    """Return the file's place in the local cache."""
    import huggingface_hub

    with _asking(repository, f"can't fetch {filename} from the Hugging Face Hub"):
        return Path(huggingface_hub.hf_hub_download(repository, filename, revision=revision))


def file_names(repository: str, revision: str | None = None) -> list[str]:
    """List a repository's files, or with HF_HUB_OFFLINE=1 those that are in the cache."""
    import huggingface_hub
    from huggingface_hub import constants

    with _asking(repository, _ABSENT):
        if not constants.HF_HUB_OFFLINE:
            return list(huggingface_hub.list_repo_files(repository, revision=revision))
        folder = _cached_folder(repository, revision)
        return [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]


def _cached_folder(repository: str, revision: str | None) -> Path:
    import huggingface_hub

    # Asking for no file accepts a repository of which only some files were ever fetched.
    return Path(huggingface_hub.snapshot_download(repository, revision=revision, allow_patterns=[]))


@contextmanager
def _asking(repository: str, failure: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError, RevisionNotFoundError

    try:
        yield
    except GatedRepoError as error:
        raise MixQError(
            f"{repository} is gated. The Hugging Face Hub says: {_explanation(error)} "
            "Once you have access, log in with `hf auth login` or set HF_TOKEN."
        ) from error
    except RevisionNotFoundError as error:
        raise MixQError(f"{repository} has no such branch, tag or commit: {_explanation(error)}") from error
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        raise MixQError(f"{repository}: {failure}: {_explanation(error)}") from error


def _explanation(error: Exception) -> str:
    """Return the server's own words, which the client may have wrapped in an error of its own, or else the client's."""
    said = getattr(error, "server_message", None) or getattr(error.__cause__, "server_message", None)
    return " ".join(str(said or error).split()) or type(error).__name__
