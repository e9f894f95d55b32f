"""This module finds the GPU on which weights are rounded, where PyTorch has one."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

from mixq_onnx.execution.cpu import has_driver
from mixq_onnx.support.errors import MixQError


def matrix_device() -> str | None:
    """Return PyTorch's name for the GPU, or None for NumPy. Without a driver PyTorch isn't even imported."""
    return "cuda" if has_driver() and find_spec("torch") and import_module("torch").cuda.is_available() else None


@contextmanager
def memory_errors(device: str | None) -> Iterator[None]:
    """Report a GPU that is too small, and afterward give its memory back, which ONNX Runtime needs next."""
    if not device:
        yield
        return
    torch = import_module("torch")
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MixQError(
            "the GPU has too little free memory for rounding; set CUDA_VISIBLE_DEVICES to nothing to use the CPU"
        ) from error
    finally:
        torch.cuda.empty_cache()
