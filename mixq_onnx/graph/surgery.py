"""Replacing nodes and dropping what is then unused, with onnx-graphsurgeon.

Its import and export of a whole model lose metadata, overloads and some types, and copy outer weights into subgraphs.
So it is given each scope's wiring alone, and every node that stays is written back as it was read.
"""

from collections.abc import Callable, Mapping, Sequence

import onnx_graphsurgeon as gs
from onnx import GraphProto, NodeProto
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter

from mixq_onnx.graph.model import Model
from mixq_onnx.graph.walk import assign, defined, reads, subgraphs


class Tensors(dict[str, gs.Variable]):
    """One scope's tensors by name, made on first use."""

    def __missing__(self, name: str) -> gs.Variable:
        self[name] = gs.Variable(name)
        return self[name]


Replacement = Callable[[Tensors], Sequence[gs.Node]]
"""Builds the nodes that go where an old node was. They take over any value that they produce."""


def pruned(model: Model) -> Model:
    """A prepared model without the nodes and weights that no output depends on."""
    model = model.copy()
    operate(model.proto.graph, {})
    return model


def operate(graph: GraphProto, replacements: Mapping[str, Replacement]) -> None:
    """Replace nodes at any depth, each named by its first output. Then drop the unused nodes and weights."""
    tensors = Tensors()
    originals: dict[int, NodeProto] = {}
    old = []
    for proto in graph.node:
        for inner in subgraphs(proto):
            operate(inner, replacements)
        inputs, outputs = [tensors[name] for name in reads(proto)], [tensors[name] for name in proto.output if name]
        old.append(gs.Node(proto.op_type, proto.name, inputs=inputs, outputs=outputs))
        originals[id(old[-1])] = proto

    nodes: list[gs.Node] = []
    for node, proto in zip(old, graph.node, strict=True):
        if proto.output and proto.output[0] in replacements:
            new = replacements[proto.output[0]](tensors)
            for output in (output for added in new for output in added.outputs):
                for producer in [producer for producer in output.inputs if id(producer) in originals]:
                    producer.outputs.clear()
            nodes += new
        nodes.append(node)
    wiring = gs.Graph(nodes, outputs=[tensors[value.name] for value in graph.output]).cleanup()

    assign(graph.node, [originals.get(id(node)) or OnnxExporter.export_node(node) for node in wiring.nodes])
    used = {tensor.name for node in wiring.nodes for tensor in node.inputs} | {value.name for value in graph.output}
    used |= {value.name for value in graph.input}
    assign(graph.initializer, [tensor for tensor in graph.initializer if tensor.name in used])
    present = set(defined(graph))
    assign(graph.value_info, [value for value in graph.value_info if value.name in present])
