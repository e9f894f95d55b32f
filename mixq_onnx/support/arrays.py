"""This module lets one piece of linear algebra run on NumPy's arrays or on PyTorch's tensors, which a GPU can hold.

The two libraries spell most things alike. Code that serves both takes its functions from `library_of`, gives each new
array the device of an old one, and mixes in no NumPy array but through `beside`.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

from mixq_onnx.support.parallel import in_blocks

Array: TypeAlias = Any
"""It is an array of either library."""


def library_of(array: Array) -> ModuleType:
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["torch"]


def zeros(shape: tuple[int, ...], device: str | None) -> Array:
    """Return fp32 zeros: PyTorch's on a device of this name, or NumPy's on none."""
    xp = import_module("torch") if device else np
    return xp.zeros(shape, dtype=xp.float32, device=device)


def beside(other: Array, values: np.ndarray) -> Array:
    """Return the values as an array of the same library and device as another. NumPy's are not copied."""
    xp = library_of(other)
    return values if xp is np else xp.asarray(values, device=other.device, copy=True)


def on_host(array: Array) -> np.ndarray:
    return array if library_of(array) is np else array.cpu().numpy()


def copy_as(array: Array, dtype: str) -> Array:
    """Return a copy in the type of this name."""
    xp = library_of(array)
    return xp.asarray(array, dtype=getattr(xp, dtype), device=array.device, copy=True)


def fill_diagonal(matrix: Array, values: np.ndarray | float) -> None:
    places = np.arange(len(matrix))
    matrix[places, places] = beside(matrix, np.full(len(matrix), values, np.float32))


def by_blocks(array: Array, work: Callable[[slice], object], start: int, stop: int, size: int) -> None:
    """Do some work on a range of an array: in blocks on all cores with NumPy, and at once with PyTorch."""
    if library_of(array) is np:
        in_blocks(work, start, stop, size)
    elif start < stop:
        work(slice(start, stop))
