"""The op library that ONNX Runtime loads, with one model's kernels inside it."""

import hashlib
from collections.abc import Iterable, Sequence
from pathlib import Path

from mixq_onnx.ops import Op
from mixq_onnx.plugins.launch import disk_cache
from mixq_onnx.plugins.launch.linking import link_runs
from mixq_onnx.plugins.launch.run import Run
from mixq_onnx.plugins.launch.table import Choices, bundle
from mixq_onnx.plugins.launch.toolchain import PLUGINS, shared_library

FILE_NAME = "libmixq_ops.so"
_PARTS = PLUGINS / "runtime" / "run.cc", PLUGINS / "runtime" / "graphs.cc"


def loadable_copy(file: Path) -> Path:
    """Return a copy that is named after its contents. A process never loads one path twice, even if it has changed."""
    content = file.read_bytes()
    return disk_cache.cached_file(f"libraries/{hashlib.sha256(content).hexdigest()[:32]}.so", lambda: content)


def op_library(choices: Choices, refused: Iterable[Op] = (), runs: Iterable[Run] = ()) -> Path:
    """Return the library for these nodes and tactics. It is compiled once, and then comes from the cache.

    It registers the nodes' ops and the runs, and also the `refused` ones, so that a node of theirs is an error.
    """
    choices, runs = link_runs(choices, runs)
    return library_around(bundle(choices, refused=refused, runs=runs))


def library_around(tables: bytes, flags: Sequence[str] = ()) -> Path:
    """Return the library with this bundle inside it. `flags` are for the compiler."""
    return shared_library(PLUGINS / "onnxruntime" / "ops.cc", tables, parts=_PARTS, flags=flags)
