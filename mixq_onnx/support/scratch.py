"""This module parks arrays on disk, so that memory doesn't grow with the model or the samples."""

import tempfile
import threading
import weakref
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from mixq_onnx.support.files import naming


class Scratch:
    """A scratch file has no name, so even a kill leaves nothing behind. It lasts as long as any of its readers."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder or Path(tempfile.gettempdir())
        with naming(self._folder, "make a scratch file"):
            self._file = tempfile.TemporaryFile(dir=self._folder, buffering=0)  # noqa: SIM115
        self._position = threading.Lock()
        weakref.finalize(self, self._file.close)

    def keep(self, array: np.ndarray) -> Callable[[], np.ndarray]:
        """Store the array, and return the function that reads it back."""
        with self._position, naming(self._folder, "write scratch data"):
            offset = self._file.seek(0, 2)
            rest = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
            while rest.size:
                rest = rest[self._file.write(rest.data) :]
        return partial(self._read, offset, array.nbytes, array.dtype, array.shape)

    def _read(self, offset: int, length: int, dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
        with self._position:
            self._file.seek(offset)
            return np.fromfile(self._file, np.uint8, length).view(dtype).reshape(shape)
