"""This pass bypasses casts of a float to its own type, with which an fp32 RMSNorm is often exported."""

from collections.abc import Iterator

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import FLOATS
from mixq_onnx.passes.base import Match


def bypass_casts(editor: Editor) -> Iterator[Match]:
    for node in editor.nodes("Cast", "Identity"):
        if node.input[0] not in editor.constants:
            (value,), (alias,) = node.input, node.output
            if editor.element_type(value) == editor.element_type(alias) in FLOATS:
                editor.reroute(alias, value)
                yield Match(node.name or alias, "Identity", kind="Cast")
