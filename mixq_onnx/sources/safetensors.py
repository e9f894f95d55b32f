"""Reading a safetensors file without PyTorch: a length, a JSON table of the tensors, and then their bytes."""

import json
import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from mixq_onnx.data.files import reading
from mixq_onnx.support.files import refuse_lfs_pointer

_FLOATS = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
_LENGTH_BYTES = 8
_LONGEST_TABLE = 100_000_000  # the format's own limit


def tensor_names(file: Path) -> list[str]:
    with reading(file, "safetensors"):
        return [*_read_table(file)[0]]


def read_floats(file: Path) -> dict[str, np.ndarray]:
    """Return every tensor of a small file, in fp32."""
    with reading(file, "safetensors of floats"):
        table, start = _read_table(file)
        tensors = {}
        for name, entry in table.items():
            count, offset = math.prod(entry["shape"]), start + entry["data_offsets"][0]
            stored = np.fromfile(file, _FLOATS[entry["dtype"]], count, offset=offset)
            tensors[name] = stored.reshape(entry["shape"]).astype(np.float32)
        return tensors


def _read_table(file: Path) -> tuple[dict[str, Any], int]:
    """Return the table, and the offset at which the tensors start."""
    refuse_lfs_pointer(file)
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        table = json.loads(stream.read(length)) if length <= _LONGEST_TABLE else None
    if not isinstance(table, dict):
        raise ValueError("it doesn't start with a table of tensors")
    table.pop("__metadata__", None)
    return table, _LENGTH_BYTES + length
