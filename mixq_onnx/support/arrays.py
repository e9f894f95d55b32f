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
_COPIED_COLUMNS = 64


def library_of(array: Array) -> ModuleType:
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["torch"]


def zeros(shape: tuple[int, ...], device: str | None) -> Array:
    """Return fp32 zeros: PyTorch's on a device of this name, or NumPy's on none."""
    xp = import_module("torch") if device else np
    return xp.zeros(shape, dtype=xp.float32, device=device)


def on_device(values: np.ndarray, device: Any) -> Array:
    """Return the values on one of PyTorch's devices, or as they are on none."""
    return import_module("torch").asarray(values, device=device, copy=True) if device else values


def beside(other: Array, values: Array) -> Array:
    """Return the values as an array of the same library and device as another."""
    return on_host(values) if library_of(other) is np else on_device(values, other.device)


def on_host(array: Array) -> np.ndarray:
    return array if library_of(array) is np else array.cpu().numpy()


def copy_as(array: Array, dtype: str) -> Array:
    """Return a copy in the type of this name."""
    xp = library_of(array)
    return xp.asarray(array, dtype=dtype if xp is np else getattr(xp, dtype), device=array.device, copy=True)


def by_rows(matrix: Array) -> Array:
    """Return a matrix laid out row after row. NumPy's own copy of a transposed one would keep missing the cache."""
    if library_of(matrix) is not np:
        return matrix.contiguous()
    if matrix.flags.c_contiguous:
        return matrix
    copy = np.empty(matrix.shape, matrix.dtype)
    for start in range(0, matrix.shape[1], _COPIED_COLUMNS):
        copy[:, start : start + _COPIED_COLUMNS] = matrix[:, start : start + _COPIED_COLUMNS]
    return copy


def fill_diagonal(matrix: Array, values: np.ndarray | float) -> None:
    places = np.arange(len(matrix))
    matrix[places, places] = beside(matrix, np.full(len(matrix), values, np.float32))


def by_blocks(array: Array, work: Callable[[slice], object], start: int, stop: int, size: int) -> None:
    """Do some work on a range of an array: in blocks on all cores with NumPy, and at once with PyTorch."""
    if library_of(array) is np:
        in_blocks(work, start, stop, size)
    elif start < stop:
        work(slice(start, stop))
