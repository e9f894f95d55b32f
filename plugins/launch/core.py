"""The native core, through the C interface in runtime/interface.cc."""

import ctypes
import weakref
from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from mixq_onnx.plugins.launch.toolchain import PLUGINS, shared_library
from mixq_onnx.support.errors import MixQError

Shape = Sequence[int]


@cache
def native(*flags: str) -> Any:
    """Load the core, compiled with these flags. Each of its functions returns a message if it fails."""
    library = ctypes.CDLL(str(shared_library(PLUGINS / "runtime" / "interface.cc", flags=flags)))
    for name in ("open", "load", "measure", "run", "close"):
        getattr(library, f"mixq_{name}").restype = ctypes.c_char_p
    return library


def check(failure: bytes | None) -> None:
    if failure:
        raise MixQError(failure.decode())


class Table:
    """The first launch table of a bundle. Shapes are those of all the op's inputs, in order."""

    def __init__(self, bundle: bytes) -> None:
        self._core, self._handle = native(), ctypes.c_void_p()
        check(self._core.mixq_open(bundle, ctypes.c_size_t(len(bundle)), ctypes.byref(self._handle)))
        # At exit the driver may be gone before this runs, and the process takes everything with it.
        weakref.finalize(self, self._core.mixq_close, self._handle).atexit = False

    def workspace_bytes(self, shapes: Sequence[Shape]) -> int:
        """Refuse shapes that don't belong together, and return the workspace that they need. This takes no GPU."""
        size = ctypes.c_int64()
        check(self._core.mixq_measure(self._handle, _packed(shapes, ()), ctypes.byref(size)))
        return size.value

    def load(self) -> None:
        """Load the kernels in this thread's CUDA context."""
        check(self._core.mixq_load(self._handle))

    def call(
        self, shapes: Sequence[Shape], addresses: Sequence[int], workspace: int, stream: int, settled: int = 0
    ) -> Callable[[], Any]:
        """Return a function that launches the kernels, and whose result goes to `check`."""
        return partial(self._core.mixq_run, self._handle, _packed(shapes, (workspace, stream, settled, *addresses)))


def _packed(shapes: Sequence[Shape], rest: Sequence[int]) -> bytes:
    """The words are their own count, then each shape as its rank and dimensions, then the rest."""
    words = [0]
    for shape in shapes:
        words.append(len(shape))
        words += shape
    words += rest
    words[0] = len(words)
    return array("q", words).tobytes()
