"""NumPy's files. Sizes are checked from the headers, before anything is unpacked."""

import math
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from mixq_onnx.data.files import Scratch, reading
from mixq_onnx.data.inputs import check_size


@dataclass(frozen=True)
class StoredArray:
    """An .npy file, of which parts are read."""

    path: Path
    origin: str
    scratch: Scratch | None = None
    """Keeps an unpacked file alive."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self._mapped().shape

    def read(self, part: int | slice | tuple[()] = ()) -> np.ndarray:
        view = self._mapped()[part]
        check_size(view.nbytes, self.origin)
        return np.array(view)

    def _mapped(self) -> np.ndarray:
        # Mapped anew each time: a lasting map would keep every sample that was read resident.
        with reading(self.origin, "an .npy file"):
            return npy.open_memmap(self.path, mode="r")


def read_npy(stream: IO[bytes], origin: str) -> np.ndarray:
    check_size(_declared_bytes(stream), origin)
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """An archive that is one sample."""
    with reading(path, "an .npz file"), zipfile.ZipFile(path) as archive:
        check_size(sum(member.file_size for member in archive.infolist()), str(path))
        arrays = {}
        for member in archive.namelist():
            with archive.open(member) as stream:
                arrays[member.removesuffix(".npy")] = read_npy(stream, str(path))
        return arrays


def unpack_npz(path: Path) -> dict[str, StoredArray]:
    """An archive of many samples, copied to disk so that one can be read without the others."""
    with reading(path, "an .npz file"), zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        if size > path.stat().st_size:  # Uncompressed, an archive may be as large as it likes.
            check_size(size, str(path))
        scratch, arrays = Scratch(), {}
        for member in archive.namelist():
            name, copy = member.removesuffix(".npy"), scratch.new_file(".npy")
            with archive.open(member) as source, copy.open("wb") as target:
                shutil.copyfileobj(source, target)
            arrays[name] = StoredArray(copy, f"{path}: '{name}'", scratch)
        return arrays


def _declared_bytes(stream: IO[bytes]) -> int:
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(stream)
    return math.prod(shape) * dtype.itemsize
