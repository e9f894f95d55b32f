"""A quantized model while it is being fused: what is known of its values, and the edits that passes make."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, helper, numpy_helper

from mixq_onnx.graph.constants import Constants
from mixq_onnx.graph.flow import Flow
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.quantized import QuantizedNode, quantized_nodes
from mixq_onnx.graph.shapes.prover import Namesakes, Shapes
from mixq_onnx.graph.surgery import operate
from mixq_onnx.graph.types import value_types
from mixq_onnx.graph.walk import Names, all_graphs, assign, is_op, sort_nodes
from mixq_onnx.ops import DYNAMIC, FUSED, rotated_if
from mixq_onnx.ops.fused import Fusion


class Editor:
    """Edits a copy of a prepared model. A value keeps its meaning for as long as it keeps its name.

    A pass deletes nothing: it reroutes, and `settle` then drops the nodes that nothing needs any more.
    """

    def __init__(self, model: Model, namesakes: Namesakes | None = None) -> None:
        self.model = model.copy()
        self._graph = self.model.proto.graph
        self.types = value_types(model)
        self.constants = Constants(model, self.types)
        self.shapes = Shapes(model, self.types, namesakes)
        self.names = Names.of(self._graph)
        self.flow = Flow(self._graph)
        self._following: dict[str, list[NodeProto]] = defaultdict(list)
        self._edited = False
        self._inputs = {value.name for value in self._graph.input}

    def layers(self) -> list[QuantizedNode]:
        return quantized_nodes(self.model)

    def fusable_layers(self) -> list[QuantizedNode]:
        return [layer for layer in self.layers() if layer.op not in DYNAMIC.values()]

    def element_type(self, name: str) -> int:
        return self.types.get(name, TypeProto()).tensor_type.elem_type

    def may_be_overridden(self, constant: str) -> bool:
        """Whether a constant comes from an initializer that is also an input, so that a feed can change it."""
        return not self._inputs.isdisjoint(tensor.name for tensor in self.constants[constant].tensors)

    def made_by(self, name: str, beside: NodeProto, *op_types: str) -> NodeProto | None:
        """The value's producer, if that is one of these standard ops and in the same graph as the node `beside`."""
        node, scope = self.flow.producer.get(name), self.flow.scope
        return node if node and is_op(node, *op_types) and scope[name] == scope[beside.output[0]] else None

    def is_needed(self, name: str, apart_from: Iterable[NodeProto]) -> bool:
        """Whether any other node needs the value's contents, and not only its shape or type."""
        ignored = {node.output[0] for node in apart_from}
        return name in self.flow.graph_outputs or any(
            node.output[0] not in ignored and node.output[0] not in self.constants and not is_op(node, "Shape")
            for node in self.flow.readers[name]
        )

    def is_residual(self, add: NodeProto) -> bool:
        """Whether it adds two activations of one shape."""
        return is_op(add, "Add") and self.shapes.same(*add.input) and not any(x in self.constants for x in add.input)

    def reroute(self, name: str, other: str) -> None:
        """Let every node that reads `name` read `other`, which is equal to it."""
        for node in self.flow.readers[name]:
            node.input[:] = [other if value == name else value for value in node.input]
            self._edited = True

    def stand_in(self, name: str, other: str) -> None:
        """Let the nodes that need only the shape or type of `name` read `other`, an earlier value with the same."""
        for node in self.flow.readers[name]:
            if is_op(node, "Shape", "CastLike") and node.input[-1] == name:
                node.input[-1] = other

    def store(self, stem: str, array: np.ndarray) -> str:
        """For small arrays."""
        return self.add_tensor(numpy_helper.from_array(array, self.names.fresh(stem)))

    def add_tensor(self, tensor: TensorProto) -> str:
        self._graph.initializer.append(tensor)
        return tensor.name

    def freeze(self, nodes: Sequence[NodeProto]) -> None:
        """An initializer that is also an input may be overridden, which wouldn't reach a node that took it in."""
        self.freeze_constants(name for node in nodes for name in node.input if name in self.constants)

    def freeze_constants(self, names: Iterable[str]) -> None:
        """Take the initializers behind these constants off the list of inputs."""
        folded = {tensor.name for name in names for tensor in self.constants[name].tensors}
        self._inputs -= folded
        assign(self._graph.input, [value for value in self._graph.input if value.name not in folded])

    def connect(self, node: NodeProto, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """The node takes over these outputs from whichever nodes make them now."""
        scope = self.flow.scope[node.output[0]]
        for name in outputs:
            if old := self.flow.producer.get(name):
                old.output[list(old.output).index(name)] = unused = self.names.fresh(name)
                self.flow.scope[unused] = scope
        for name in node.output:
            self.flow.producer.pop(name, None)
        node.input[:], node.output[:] = inputs, outputs
        self.flow.producer |= dict.fromkeys(outputs, node)
        self.flow.scope |= dict.fromkeys(outputs, scope)
        self._edited = True

    def convert(
        self, layer: QuantizedNode, fusion: Fusion, values: Mapping[str, str], options: Mapping[str, float]
    ) -> None:
        """Make the layer the fused op. `values` names its new or changed inputs and outputs."""
        node, op = layer.node, rotated_if(layer.op.rotated, FUSED[layer.scheme, fusion])
        names = {**dict(zip(layer.op.inputs, node.input, strict=True)), "y": node.output[0], **values}
        node.op_type = op.name
        node.attribute.extend(helper.make_attribute(name, value) for name, value in options.items())
        self.connect(node, [names[role] for role in op.inputs], [names[role] for role in op.outputs])

    def insert_after(self, node: NodeProto, new: NodeProto) -> None:
        """`node` must have its final outputs."""
        self._following[node.output[0]].append(new)
        self._edited = True

    def settle(self) -> None:
        """After each pass. The nodes in hand are then stale."""
        if not self._edited:
            return
        if self._following:
            splice(self._graph, lambda node: [node, *self._following.pop(node.output[0], [])])
        sort_nodes(self._graph)
        operate(self._graph, {})
        self.flow, self._edited = Flow(self._graph), False


def splice(top: GraphProto, replacement: Callable[[NodeProto], Iterable[NodeProto]]) -> None:
    """Put other nodes in the place of each, at any depth."""
    for graph in reversed(list(all_graphs(top))):  # inner graphs first, as replacing nodes copies them
        assign(graph.node, [new for node in graph.node for new in replacement(node)])
