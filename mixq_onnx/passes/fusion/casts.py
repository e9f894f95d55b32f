"""Bypassing casts of a float to its own type, which give one value two names. An fp32 RMSNorm is often exported so."""

from onnx import TensorProto

from mixq_onnx.graph.editor import Editor

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def bypass_casts(editor: Editor) -> None:
    for node in editor.nodes("Cast", "Identity"):
        if node.input[0] not in editor.constants:
            (value,), (alias,) = node.input, node.output
            if editor.element_type(value) == editor.element_type(alias) in _FLOATS:
                editor.reroute(alias, value)
