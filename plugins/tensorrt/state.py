"""What an engine stores for each plugin: the node, and for each architecture its tactics and compiled kernels.

It is a ZIP of node.json and one cubin per kernel digest.
"""

import io
import json
import logging
import zipfile
from dataclasses import asdict
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

from mixq_onnx.ops import known_op
from mixq_onnx.plugins.launch.compiler import architecture_for, compile_all
from mixq_onnx.plugins.launch.driver import current_context, current_gpu
from mixq_onnx.plugins.launch.node import Node, Tactics
from mixq_onnx.plugins.launch.nodes import node_kind
from mixq_onnx.plugins.launch.program import Program
from mixq_onnx.plugins.launch.source import kernel_version
from mixq_onnx.plugins.launch.targets import Targets
from mixq_onnx.support.errors import MixQError

_VERSION = 1
_programs: WeakValueDictionary[tuple[int, bytes], Program] = WeakValueDictionary()
"""Layers of one shape share a program in each CUDA context. It is freed with the last of their plugins."""


@cache  # a model has many layers of each shape
def make_state(node: Node, most_rows: int, targets: Targets) -> bytes:
    tactics = {arch: targets.tactics(node, arch, most_rows) for arch in targets.compiled_for(node.needs_fp8)}
    description = {
        "version": _VERSION,
        "spec": asdict(node.spec),
        "most_rows": most_rows,
        "kernel_version": kernel_version(),
        "tactics": {
            arch: [[rows, type(tactic).__name__, vars(tactic)] for rows, tactic in table.items()]
            for arch, table in tactics.items()
        },
    }
    entries = {"node.json": json.dumps(description).encode()}
    for arch, table in tactics.items():
        entries |= compile_all(node.sources(table.values()), arch)
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, entry in entries.items():
            archive.writestr(zipfile.ZipInfo(name), entry, zipfile.ZIP_DEFLATED)
    return content.getvalue()


class State:
    def __init__(self, content: bytes) -> None:
        self.content = content
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                self._cubins = {name: archive.read(name) for name in archive.namelist()}
        except zipfile.BadZipFile as error:
            raise MixQError(f"the engine is damaged: {error}") from error
        self._described: dict[str, Any] = json.loads(self._cubins.pop("node.json"))
        if self._described["version"] > _VERSION:
            raise MixQError("the engine was built by a later mixq-onnx; upgrade, or build it again")
        kind = node_kind(known_op(self._described["spec"]["op_type"]))
        self.node = kind(kind.spec_type(**self._described["spec"]))

    def tactics(self, architecture: int, multiprocessors: int) -> Tactics:
        """An engine from another release or for another GPU gets today's defaults."""
        stored = self._described["tactics"].get(str(architecture))
        if not stored or self._described["kernel_version"] != kernel_version():
            return self.node.default_tactics(architecture, multiprocessors, self._described["most_rows"])
        kinds = {kind.__name__: kind for kind in self.node.tactic_types}
        return {rows: kinds[name](**fields) for rows, name, fields in stored}

    def program(self) -> Program:
        """Load the node's kernels on the current GPU, and compile any that the engine lacks."""
        gpu = current_gpu()
        key, architecture = (current_context(), self.content), architecture_for(gpu.capability)
        if loaded := _programs.get(key):
            return loaded
        tactics = self.tactics(architecture, gpu.multiprocessors)
        if any(source.digest(architecture) not in self._cubins for source in self.node.sources(tactics.values())):
            _warn_of_compiling(gpu.capability)
        # TensorRT doesn't say where a plugin's constant inputs come from, so a launch of its own may be writing them.
        return _programs.setdefault(key, Program(self.node, tactics, self._cubins, settled=0))


@cache
def _warn_of_compiling(capability: int) -> None:
    logging.getLogger("mixq_onnx").warning(
        "Compiling MixQ kernels for sm_%d, since the engine was built for another GPU or by another release", capability
    )
