"""This module applies the editor's replacements with onnx-graphsurgeon, and drops what is then unused.

Graphsurgeon's import and export of a whole model lose metadata, overloads and some types, and copy outer weights into
subgraphs. So it is given each scope's wiring alone, and every node that stays is written back as it was read.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache

import onnx_graphsurgeon as gs
from onnx import GraphProto, NodeProto

from mixq_onnx.graph.model import Model
from mixq_onnx.graph.walk import assign, defined, reads, sort_nodes, subgraphs


def pruned(model: Model) -> Model:
    """Return a prepared model without the nodes and weights that no output depends on."""
    model = model.copy()
    rewire(model.proto.graph, {})
    return model


def rewire(graph: GraphProto, places: Mapping[int, Sequence[NodeProto]]) -> None:
    """Replace nodes at any depth, put them in order, and drop the unused nodes and weights.

    `places` maps a node's id to the nodes that take its place, and a graph's id to those that go first in it. Where two
    nodes make one value, the first takes it over and the second is dropped.
    """
    tensor, nodes, in_order = cache(gs.Variable), [], True
    for proto in _placed([*places.get(id(graph), ()), *graph.node], places):
        for inner in subgraphs(proto):
            rewire(inner, places)
        outputs = [tensor(name) for name in proto.output if name]
        if not any(output.inputs for output in outputs):
            in_order &= not any(output.outputs for output in outputs)
            nodes.append(gs.Node(proto.op_type, "", {"proto": proto}, list(map(tensor, reads(proto))), outputs))
    wiring = gs.Graph(nodes, outputs=[tensor(value.name) for value in graph.output]).cleanup()

    assign(graph.node, [node.attrs["proto"] for node in wiring.nodes])
    if not in_order:  # Graphsurgeon's own sort goes by depth, which would scatter each block's nodes.
        sort_nodes(graph)
    used = {value.name for values in (graph.input, graph.output, *(n.inputs for n in wiring.nodes)) for value in values}
    assign(graph.initializer, [stored for stored in graph.initializer if stored.name in used])
    present = set(defined(graph))
    assign(graph.value_info, [value for value in graph.value_info if value.name in present])


def _placed(nodes: Sequence[NodeProto], places: Mapping[int, Sequence[NodeProto]]) -> Iterator[NodeProto]:
    """Yield what takes the place of each node, which may have been replaced in its turn."""
    for node in nodes:
        for new in places.get(id(node), [node]):
            yield from [new] if new is node else _placed([new], places)
