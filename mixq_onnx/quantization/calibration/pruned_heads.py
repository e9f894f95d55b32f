"""This module lets calibration see every token at a head that the graph gives only the last one."""

from collections.abc import Sequence
from dataclasses import replace

from onnx import NodeProto

from mixq_onnx.data.roles import has_cache
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.walk import attributes, is_op
from mixq_onnx.passes.linear.layer import Layer


def with_every_token(model: Model, layers: Sequence[Layer]) -> tuple[Model, Sequence[Layer]]:
    """Return the layers to watch, and their model. A pruned head is watched at a new node that reads all tokens.

    While a decoder generates, each token is the last one once.
    """
    if not has_cache(value.name for value in model.inputs) or not any(layer.is_head for layer in layers):
        return model, layers
    editor, watched = Editor(model), list(layers)
    for number, layer in enumerate(layers):
        if layer.is_head and not layer.input_perm and (pick := _last_token_behind(editor, layer.input)):
            b = editor.builder("every_token")
            watched[number] = replace(layer, input=pick.input[0], product=b("Identity", pick.input[0]))
            editor.graph.node.extend(b.nodes)
    return editor.model, watched


def _last_token_behind(editor: Editor, name: str) -> NodeProto | None:
    """Return the node of the main graph that picks a value as x[:, -1] or x[:, -1:]."""
    made = {output: node for node in editor.graph.node for output in node.output}
    while (node := made.get(name)) and is_op(node, "Unsqueeze"):
        name = node.input[0]
    if not node or not is_op(node, "Gather", "Slice") or editor.shapes.rank(node.input[0]) != 3:
        return None
    integers = editor.shapes.integers
    if is_op(node, "Gather"):
        return node if (attributes(node).get("axis"), integers.numbers(node.input[1])) == (1, (-1,)) else None
    return node if (integers.run_of(node) or ())[:2] == (1, -1) else None
