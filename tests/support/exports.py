"""Tiny exports of the example models, made once for all tests."""

import tempfile
import warnings
from functools import cache
from pathlib import Path

from mixq_onnx.models.catalog import write_model

_FOLDER = tempfile.TemporaryDirectory(prefix="mixq-exports-")


@cache
def tiny_export(name, exporter, dtype="fp32"):
    path = Path(_FOLDER.name, f"{name}-{exporter}-{dtype}.onnx")
    with warnings.catch_warnings(action="ignore"):  # Tracing warns of much that doesn't concern these models.
        write_model(name, path, dtype=dtype, exporter=exporter, tiny=True)
    return path
