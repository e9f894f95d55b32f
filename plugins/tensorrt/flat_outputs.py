"""Passing the outputs of an If through it as vectors, which leaves the model's answers as they are.

TensorRT-RTX's builder fails on an If that holds a plugin, if an output has several dynamic dimensions and its shape
depends on the branch, as a merged decoder's cache does. So each branch flattens such an output, and it is reshaped
after the If. A shape can't leave an If as values, so each dimension leaves as the length of another vector.
"""

from onnx import GraphProto, NodeProto, TensorProto, helper

from mixq_onnx.graph.branches import holds_mixq
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.types import rank, static_shape
from mixq_onnx.graph.walk import subgraphs


def flatten_if_outputs(editor: Editor) -> None:
    """Rewrite each If that holds MixQ nodes."""
    for node in filter(holds_mixq, editor.nodes("If")):
        for position, name in enumerate(list(node.output)):
            if (axes := rank(kind := editor.types.get(name)) or 0) > 1 and static_shape(kind) is None:
                for branch in subgraphs(node):
                    _flatten(editor, branch, position, axes)
                _restore(editor, node, position, axes)


def _flatten(editor: Editor, branch: GraphProto, position: int, axes: int) -> None:
    """Make one output a vector, and append a vector for each of its dimensions, one longer so that none is empty."""
    output, b = branch.output[position], editor.builder("flat")
    lengths = b("Add", b("Shape", output.name), [1])
    for axis in range(axes):
        vector = b("ConstantOfShape", b("Gather", lengths, [axis]))
        branch.output.append(helper.make_tensor_value_info(vector, TensorProto.FLOAT, [None]))
    output.name = b("Reshape", output.name, [-1])
    output.type.tensor_type.ClearField("shape")
    editor.insert(branch, b.nodes)


def _restore(editor: Editor, node: NodeProto, position: int, axes: int) -> None:
    """Give one output of the If its shape again, under the name that it had."""
    name, b = node.output[position], editor.builder("flat")
    node.output[position] = editor.names.fresh(f"{name}/flat")
    node.output.extend(editor.names.fresh(f"{name}/axis") for _ in range(axes))
    lengths = b("Concat", *(b("Shape", vector) for vector in node.output[-axes:]), axis=0)
    b("Reshape", node.output[position], b("Sub", lengths, [1]), outputs=[name], allowzero=1)
    editor.insert(node, b.nodes)
