"""This module checks what later passes take for granted of a graph.

ONNX's whole checker would want the weights, and refuses much that runs, such as an output without a shape.
"""

from collections import Counter

import onnx
from onnx import ModelProto, TensorProto

from mixq_onnx.graph.walk import all_nodes, is_op, model_graphs, model_nodes, opset_of, stored_names, subgraphs
from mixq_onnx.support.errors import MixQError


def check_validity(model: ModelProto, name: str) -> None:
    values = [value for graph in model_graphs(model) for value in (*graph.input, *graph.output, *graph.value_info)]
    names = [item.name for item in (*values, *model.functions)]
    names += [stored for graph in model_graphs(model) for stored in stored_names(graph)]
    for node in model_nodes(model):
        names += [node.name, node.op_type, node.domain, *node.input, *node.output, *(a.name for a in node.attribute)]
    for text in names:
        if isinstance(text, bytes):  # as protobuf hands over a string that it can't decode
            raise MixQError(f"{name} is damaged: the name {text!r} is not UTF-8")
    for value in values:
        if value.type.tensor_type.elem_type not in TensorProto.DataType.values():
            raise MixQError(f"{name} is damaged: {value.name!r} has an unknown type")
    for graph in model_graphs(model):
        if twice := [stored for stored, count in Counter(stored_names(graph)).items() if count > 1]:
            raise MixQError(f"{name} is not a valid model: it has two initializers named {twice[0]!r}")
    _check_standard_nodes(model, name)


def _check_standard_nodes(model: ModelProto, name: str) -> None:
    opset, context = opset_of(model), onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset, "ai.onnx": opset}
    for node in all_nodes(model.graph):
        # The checker would read a node's tensors, and look for a subgraph's outer values.
        plain = not any(subgraphs(node)) and not any(
            a.HasField("t") or a.HasField("sparse_tensor") for a in node.attribute
        )
        if plain and is_op(node, node.op_type) and onnx.defs.has(node.op_type, opset):
            try:
                onnx.checker.check_node(node, context)
            except onnx.checker.ValidationError as error:
                raise MixQError(f"{name} is not a valid model: {str(error).strip()}") from error
