"""What an engine stores for each plugin: the node, and for each architecture its tactics and compiled kernels.

It is a ZIP of node.json and one cubin per kernel digest.
"""

import io
import json
import zipfile
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

from mixq_onnx.errors import MixQError
from mixq_onnx.plugins.launch.compiler import architecture_for, check_support, compile_all, kernel_version
from mixq_onnx.plugins.launch.driver import current_gpu, why_no_gpu
from mixq_onnx.plugins.launch.node import Node, Tactics
from mixq_onnx.plugins.launch.nodes import NODE_TYPES
from mixq_onnx.plugins.launch.program import Program
from mixq_onnx.plugins.launch.tuning import tuned_tactics

_VERSION = 1
_RTX_CAPABILITIES = (80, 89, 120)
_TYPICAL_MULTIPROCESSORS = 128


@dataclass(frozen=True)
class Targets:
    """The GPUs that an engine's kernels are made for."""

    capabilities: tuple[int, ...] = ()
    """By default this machine's GPU, and where it has none, all that TensorRT-RTX runs on."""
    tune: bool = True

    def architectures(self, needs_fp8: bool) -> list[int]:
        capabilities = self.capabilities or (() if why_no_gpu() else (current_gpu().capability,))
        for capability in capabilities:
            check_support(capability, needs_fp8)
        return sorted(set(map(architecture_for, capabilities or _RTX_CAPABILITIES[needs_fp8:])))

    def tactics(self, node: Node, architecture: int, most_rows: int) -> Tactics:
        here = not why_no_gpu() and architecture_for(current_gpu().capability) == architecture
        if here and self.tune:
            return tuned_tactics(node, most_rows)
        return _defaults(
            node, architecture, current_gpu().multiprocessors if here else _TYPICAL_MULTIPROCESSORS, most_rows
        )


def _defaults(node: Node, architecture: int, multiprocessors: int, most_rows: int) -> Tactics:
    return {rows: node.candidates(rows, architecture, multiprocessors)[0] for rows in node.bounds(most_rows)}


@cache  # a model has many layers of each shape
def make_state(node: Node, most_rows: int, targets: Targets) -> bytes:
    tactics = {arch: targets.tactics(node, arch, most_rows) for arch in targets.architectures(node.needs_fp8)}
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
        entries |= compile_all((launch.source for launch in node.every_launch(table)), arch)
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
        kind = NODE_TYPES[self._described["spec"]["op_type"]]
        self.node = kind(kind.spec_type(**self._described["spec"]))

    def tactics(self, architecture: int, multiprocessors: int) -> Tactics:
        """An engine from another release or for another GPU gets today's defaults."""
        stored = self._described["tactics"].get(str(architecture))
        if not stored or self._described["kernel_version"] != kernel_version():
            return _defaults(self.node, architecture, multiprocessors, self._described["most_rows"])
        kinds = {kind.__name__: kind for kind in self.node.tactic_types}
        return {rows: kinds[name](**fields) for rows, name, fields in stored}

    def program(self) -> Program:
        gpu = current_gpu()
        return Program(self.node, self.tactics(architecture_for(gpu.capability), gpu.multiprocessors), self._cubins)
