"""This module hands a model to a runtime, which takes more than 2 GiB only from a file."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mixq_onnx.graph.load import load_model
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.prepare import prepare
from mixq_onnx.graph.save import save_model


@contextmanager
def as_file(model: Model) -> Iterator[Path]:
    """Yield the model's own file if the model is unchanged, and otherwise a temporary one."""
    if model.files and load_model(model.files[0]).proto == model.proto:
        yield model.files[0]
        return
    with tempfile.TemporaryDirectory(prefix="mixq-") as folder:
        yield save_model(prepare(model), Path(folder, "model.onnx"))[0]
