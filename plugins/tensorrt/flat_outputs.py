"""Passing the outputs of an If through it as vectors, which leaves the model's answers as they are.

TensorRT-RTX's builder fails on an If that holds a plugin, if an output has several dynamic dimensions and its shape
depends on the branch, as a merged decoder's cache does. So each branch flattens such an output, and it is reshaped
after the If. A shape can't leave an If as values, so each dimension leaves as the length of another vector.
"""

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from mixq_onnx.graph.branches import holds_mixq
from mixq_onnx.graph.builder import Builder
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.types import rank, static_shape, value_types
from mixq_onnx.graph.walk import Names, all_graphs, all_nodes, assign, is_op, subgraphs

_ONE = np.array([1], np.int64)


def flatten_if_outputs(prepared: Model) -> None:
    """Rewrite, in place, each If that holds MixQ nodes."""
    top = prepared.proto.graph
    if not any(map(_is_concerned, all_nodes(top))):
        return
    types, names = value_types(prepared), Names.of(top)
    ranks = {name: rank(kind) or 0 for name, kind in types.items() if static_shape(kind) is None}
    for graph in reversed(list(all_graphs(top))):  # inner graphs first, as replacing a graph's nodes copies them
        nodes = []
        for node in graph.node:
            nodes.append(node)
            for position, name in enumerate(list(node.output) if _is_concerned(node) else ()):
                if ranks.get(name, 0) > 1:
                    for branch in subgraphs(node):
                        _flatten(branch, position, ranks[name], Builder(names, "flat", branch.node))
                    _restore(node, position, ranks[name], names, Builder(names, "flat", nodes))
        assign(graph.node, nodes)


def _is_concerned(node: NodeProto) -> bool:
    return is_op(node, "If") and holds_mixq(node)


def _flatten(branch: GraphProto, position: int, axes: int, add: Builder) -> None:
    """Make one output a vector, and append a vector for each of its dimensions, one longer so that none is empty."""
    output = branch.output[position]
    lengths = add("Add", add("Shape", output.name), _ONE)
    for axis in range(axes):
        vector = add("ConstantOfShape", add("Gather", lengths, np.array([axis], np.int64)))
        branch.output.append(helper.make_tensor_value_info(vector, TensorProto.FLOAT, [None]))
    output.name = add("Reshape", output.name, -_ONE)
    output.type.tensor_type.ClearField("shape")


def _restore(node: NodeProto, position: int, axes: int, names: Names, add: Builder) -> None:
    """Give one output of the If its shape again, under the name that it had."""
    name = node.output[position]
    node.output[position] = names.fresh(f"{name}/flat")
    node.output.extend(names.fresh(f"{name}/axis") for _ in range(axes))
    lengths = add("Concat", *(add("Shape", vector) for vector in node.output[-axes:]), axis=0)
    add("Reshape", node.output[position], add("Sub", lengths, _ONE), outputs=[name], allowzero=1)
