"""This module records which node produces and which nodes read each value of a prepared model, in all its scopes."""

from collections import defaultdict

from onnx import GraphProto, NodeProto

from mixq_onnx.graph.walk import all_graphs, is_op, subgraphs


class Flow:
    def __init__(self, top: GraphProto) -> None:
        self.producer: dict[str, NodeProto] = {}
        self.readers: dict[str, list[NodeProto]] = defaultdict(list)
        self.scope: dict[str, int] = {}
        """Tells apart the graphs in which nodes' outputs are made."""
        self.graph_outputs: set[str] = set()
        self.leaves_as: dict[str, list[str]] = defaultdict(list)
        """What a subgraph's output is called outside."""
        for index, graph in enumerate(all_graphs(top)):
            self.graph_outputs.update(value.name for value in graph.output)
            for node in graph.node:
                self.producer |= dict.fromkeys(node.output, node)
                self.scope |= dict.fromkeys(node.output, index)
                for name in node.input:
                    self.readers[name].append(node)
                for inner in subgraphs(node):
                    results = inner.output[1:] if is_op(node, "Loop") else inner.output  # after the condition
                    for value, outer in zip(results, node.output, strict=False):
                        self.leaves_as[value.name].append(outer)

    def only_reader(self, name: str) -> NodeProto | None:
        """Return the one node that reads a value, if that is in the same scope and nothing else needs the value."""
        if name in self.graph_outputs or len(self.readers[name]) != 1:
            return None
        (node,) = self.readers[name]
        return node if node.output and self.scope[node.output[0]] == self.scope[name] else None
