"""This module lets one piece of linear algebra run on NumPy's arrays or on PyTorch's tensors, which a GPU can hold.

The two libraries spell most things alike. Code that serves both takes its functions from `library_of`, gives each new
array the device of an old one, and mixes in no NumPy array but through `beside`.
"""

import sys
from types import ModuleType
from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""It is an array of either library."""


def library_of(array: Array) -> ModuleType:
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["torch"]


def beside(other: Array, values: np.ndarray) -> Array:
    """Return the values as an array of the same library and device as another. It may share their memory."""
    return library_of(other).asarray(values, device=other.device)


def on_host(array: Array) -> np.ndarray:
    return array if library_of(array) is np else array.cpu().numpy()


def copy_as(array: Array, dtype: str) -> Array:
    """Return a copy in the type of this name."""
    xp = library_of(array)
    return xp.asarray(array, dtype=getattr(xp, dtype), device=array.device, copy=True)


def empty_beside(other: Array, *shape: int) -> Array:
    """Return an array of this shape, in another's type and on its device."""
    return library_of(other).empty(shape, dtype=other.dtype, device=other.device)
