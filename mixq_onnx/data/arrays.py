"""NumPy's files. Sizes are checked from the headers, before anything is unpacked."""

import math
import shutil
import tempfile
import weakref
import zipfile
from contextlib import nullcontext
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy

from mixq_onnx.data.files import reading
from mixq_onnx.data.inputs import check_size


class StoredArray:
    """An .npy file, of which parts are read. An open file is closed with this object."""

    def __init__(self, file: Path | IO[bytes], origin: str) -> None:
        self._file, self._origin = file, origin
        if not isinstance(file, Path):
            weakref.finalize(self, file.close)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._mapped().shape

    def read(self, part: int | slice | tuple[()] = ()) -> np.ndarray:
        view = self._mapped()[part]
        check_size(view.nbytes, self._origin)
        return np.array(view)

    def _mapped(self) -> np.ndarray:
        # Mapped anew each time: a lasting map would keep every sample that was read resident.
        with (
            reading(self._origin, "an .npy file"),
            self._file.open("rb") if isinstance(self._file, Path) else nullcontext(self._file) as file,
        ):
            shape, fortran, dtype = _header(file)
            return np.memmap(file, dtype, "r", file.tell(), shape, "F" if fortran else "C")


def read_npy(stream: IO[bytes], origin: str) -> np.ndarray:
    shape, _, dtype = _header(stream)
    check_size(math.prod(shape) * dtype.itemsize, origin)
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
    """An archive of many samples, copied to nameless files so that one can be read without the others."""
    with reading(path, "an .npz file"), zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        if size > path.stat().st_size:  # Uncompressed, an archive may be as large as it likes.
            check_size(size, str(path))
        arrays = {}
        for member in archive.namelist():
            name, copy = member.removesuffix(".npy"), tempfile.TemporaryFile()  # noqa: SIM115
            arrays[name] = StoredArray(copy, f"{path}: '{name}'")
            with archive.open(member) as stream:
                shutil.copyfileobj(stream, copy)
            copy.flush()
        return arrays


def _header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    stream.seek(0)
    read = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read(stream)
    if dtype.hasobject:
        raise ValueError("it holds pickled Python objects, which are never loaded. Save plain arrays.")
    return shape, fortran, dtype
