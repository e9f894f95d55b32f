"""This module walks a graph and the graphs nested in it."""

import heapq
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from typing import Any

import onnx
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from mixq_onnx.ops.builder import Names

Body = GraphProto | FunctionProto
RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")


def subgraphs(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """Yield the graph, then every graph nested in it."""
    yield graph
    for node in all_nodes(graph):
        yield from subgraphs(node)


def all_nodes(body: Body) -> Iterator[NodeProto]:
    """Yield every node at any depth, a node before those in its subgraphs."""
    for node in body.node:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph)


def model_nodes(model: ModelProto) -> Iterator[NodeProto]:
    """Yield every node of the graph and of the local functions."""
    yield from all_nodes(model.graph)
    for function in model.functions:
        yield from all_nodes(function)


def model_graphs(model: ModelProto) -> Iterator[GraphProto]:
    yield model.graph
    for node in model_nodes(model):
        yield from subgraphs(node)


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Yield every stored tensor: initializers and attributes."""
    for graph in model_graphs(model):
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)
    attributes = [attribute for node in model_nodes(model) for attribute in node.attribute]
    attributes += [attribute for function in model.functions for attribute in function.attribute_proto]
    for attribute in attributes:
        if attribute.HasField("t"):
            yield attribute.t
        if attribute.HasField("sparse_tensor"):
            yield from (attribute.sparse_tensor.values, attribute.sparse_tensor.indices)
        yield from attribute.tensors


def initializers(top: GraphProto) -> dict[str, TensorProto]:
    """Return the initializers of every scope by name."""
    return {tensor.name: tensor for graph in all_graphs(top) for tensor in graph.initializer}


def stored_names(graph: GraphProto) -> list[str]:
    return [tensor.name for tensor in graph.initializer] + [sparse.values.name for sparse in graph.sparse_initializer]


def defined(graph: GraphProto) -> list[str]:
    """List the values that this scope itself defines."""
    outputs = [name for node in graph.node for name in node.output if name]
    return list(dict.fromkeys([*(value.name for value in graph.input), *stored_names(graph), *outputs]))


def reads(node: NodeProto) -> list[str]:
    """List the values that a node needs: its inputs, and those that its subgraphs take from outer scopes."""
    names = [name for name in node.input if name]
    names += [name for graph in subgraphs(node) for name in outer_reads(graph)]
    return list(dict.fromkeys(names))


def outer_reads(graph: GraphProto) -> list[str]:
    """List the values that a subgraph takes from outer scopes."""
    local = set(defined(graph))
    inner = [name for node in graph.node for name in reads(node)] + [value.name for value in graph.output]
    return [name for name in dict.fromkeys(inner) if name not in local]


def is_op(node: NodeProto, *op_types: str) -> bool:
    """Return whether this is one of the named standard operators."""
    return node.op_type in op_types and node.domain in ("", "ai.onnx")


def attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}


def opset_of(model: ModelProto | FunctionProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def assign(field: Any, messages: Iterable[Any]) -> None:
    """Replace the contents of a repeated field. The new messages may come from the field itself."""
    messages = list(messages)
    del field[:]
    field.extend(messages)


def drop(field: Any, names: Container[str]) -> None:
    """Take the messages with these names out of a repeated field."""
    assign(field, [message for message in field if message.name not in names])


def sort_nodes(graph: GraphProto) -> None:
    """Put producers before consumers at every depth, otherwise keeping the order. Raises ValueError on a cycle."""
    for node in graph.node:
        for inner in subgraphs(node):
            sort_nodes(inner)
    producer = {name: index for index, node in enumerate(graph.node) for name in node.output}
    waiting = [{producer[name] for name in reads(node) if name in producer} for node in graph.node]
    consumers = defaultdict(list)
    for index, producers in enumerate(waiting):
        for earlier in producers:
            consumers[earlier].append(index)
    ready = [index for index, producers in enumerate(waiting) if not producers]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for later in consumers[order[-1]]:
            waiting[later].remove(order[-1])
            if not waiting[later]:
                heapq.heappush(ready, later)
    if len(order) < len(waiting):
        raise ValueError("its nodes form a cycle")
    if order != sorted(order):
        assign(graph.node, [graph.node[index] for index in order])


def names_in(graph: GraphProto) -> Names:
    """Return names that avoid that of every value and node, at any depth."""
    values = [name for scope in all_graphs(graph) for name in defined(scope)]
    return Names([*values, *(node.name for node in all_nodes(graph))])


def import_domain(model: ModelProto, domain: str) -> None:
    if all(entry.domain != domain for entry in model.opset_import):
        model.opset_import.append(onnx.helper.make_opsetid(domain, 1))
