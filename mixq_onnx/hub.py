"""Fetching a file from the Hugging Face Hub."""

from pathlib import Path

from mixq_onnx.errors import MixQError


def download(repository: str, filename: str) -> Path:
    """The file's place in the local cache."""
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(repository, filename))
    except Exception as error:  # The hub's errors and its HTTP client's share no base class.
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise MixQError(f"{repository}: can't fetch {filename} from the Hugging Face Hub: {cause}") from error
