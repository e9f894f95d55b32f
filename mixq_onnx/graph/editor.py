"""This module holds the one editor, through which passes find, build and replace nodes."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, TypeProto, numpy_helper

from mixq_onnx.graph.constants import Constants
from mixq_onnx.graph.flow import Flow
from mixq_onnx.graph.functions import define_ops
from mixq_onnx.graph.model import Model, as_bytes
from mixq_onnx.graph.quantized import QuantizedNode, quantized_nodes
from mixq_onnx.graph.shapes.prover import Namesakes, Shapes
from mixq_onnx.graph.surgery import rewire
from mixq_onnx.graph.walk import all_nodes, drop, is_op, names_in, opset_of
from mixq_onnx.ops.builder import Builder, Names
from mixq_onnx.support.scratch import Scratch


class Editor:
    """An editor works on a copy of a prepared model, and reads no weight unless it is asked to.

    A value keeps its meaning for as long as it keeps its name, so types, constants and shapes are worked out once, on
    first use. A pass deletes nothing: it reroutes or replaces, and `settle` drops the nodes that nothing needs.
    """

    def __init__(self, model: Model) -> None:
        self.open(model)

    def open(self, model: Model, namesakes: Namesakes | None = None) -> None:
        """Start again on a copy of this model."""
        vars(self).clear()
        self._opened, self._namesakes, self.model = model, namesakes, model.copy()
        self.graph = self.model.proto.graph
        self._inputs = {value.name for value in self.graph.input}
        self._weights: dict[tuple[object, ...], str] = {}
        self._places: dict[int, list[NodeProto]] = {}
        self._held: list[NodeProto | GraphProto] = []  # A message keeps its id only while it is held.
        self._edited = False

    # Finding

    @property
    def types(self) -> dict[str, TypeProto]:
        return self.constants.types

    @cached_property
    def constants(self) -> Constants:
        return Constants(self._opened)

    @cached_property
    def shapes(self) -> Shapes:
        return Shapes(self._opened, self.types, self._namesakes)

    @cached_property
    def flow(self) -> Flow:
        return Flow(self.graph)

    def nodes(self, *op_types: str) -> Iterator[NodeProto]:
        """Yield the nodes of these standard ops, or else all nodes, at any depth."""
        return (node for node in all_nodes(self.graph) if not op_types or is_op(node, *op_types))

    def layers(self) -> list[QuantizedNode]:
        return quantized_nodes(self.model)

    def element_type(self, name: str) -> int:
        return self.types.get(name, TypeProto()).tensor_type.elem_type

    def may_be_overridden(self, constant: str) -> bool:
        """Return whether a constant comes from an initializer that is also an input, so that a feed can change it."""
        return not self._inputs.isdisjoint(tensor.name for tensor in self.constants[constant].tensors)

    def fixed_value(self, name: str, most: int) -> np.ndarray | None:
        """Read a constant that no feed can change, unless it has more than `most` elements."""
        is_small = name in self.constants and math.prod(self.constants.describe(name)[0]) <= most
        return self.constants[name].read() if is_small and not self.may_be_overridden(name) else None

    def made_by(self, name: str, beside: NodeProto, *op_types: str) -> NodeProto | None:
        """Return a value's producer, if that is one of these standard ops and in the same graph as `beside`."""
        node, scope = self.flow.producer.get(name), self.flow.scope
        return node if node and is_op(node, *op_types) and scope[name] == scope[beside.output[0]] else None

    def is_needed(self, name: str, apart_from: Iterable[NodeProto]) -> bool:
        """Return whether any other node needs the value's contents, and not only its shape or type."""
        ignored = {node.output[0] for node in apart_from}
        return name in self.flow.graph_outputs or any(
            node.output[0] not in ignored and node.output[0] not in self.constants and not is_op(node, "Shape")
            for node in self.flow.readers[name]
        )

    # Building

    @cached_property
    def names(self) -> Names:
        return names_in(self._opened.proto.graph)

    def builder(self, stem: str) -> Builder:
        """Return a builder, whose nodes enter the graph through `replace` or `insert`."""
        return Builder(opset_of(self.model.proto), self.names, stem)

    def add_tensor(self, tensor: TensorProto) -> str:
        self.graph.initializer.append(tensor)
        return tensor.name

    def store(self, stem: str, array: np.ndarray) -> str:
        """Add a small initializer and return its name."""
        return self.add_tensor(numpy_helper.from_array(array, self.names.fresh(stem)))

    def store_weight(self, stem: str, array: np.ndarray, scratch: Scratch) -> str:
        """Return the name of an initializer that holds the array. Equal ones are stored once, large ones on disk."""
        data = as_bytes(array)
        if (identity := (array.dtype, array.shape, hashlib.sha256(data.data).digest())) not in self._weights:
            array = data.view(array.dtype).reshape(array.shape)
            tensor = self.model.weights.tensor(self.names.fresh(stem), array, scratch.keep)
            self._weights[identity] = self.add_tensor(tensor)
        return self._weights[identity]

    # Changing

    def replace(self, node: NodeProto, new: Iterable[NodeProto]) -> None:
        """Put other nodes in a node's place. They take over any value that they make from a later node."""
        self._place(node)[:] = new

    def insert(self, after: NodeProto | GraphProto, new: Iterable[NodeProto]) -> None:
        """Add nodes after a node, or to a graph at the first place where their inputs are ready."""
        self._place(after).extend(new)

    def _place(self, where: NodeProto | GraphProto) -> list[NodeProto]:
        self._held.append(where)
        self._edited = True
        return self._places.setdefault(id(where), [where] if isinstance(where, NodeProto) else [])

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

    def release(self, name: str) -> str:
        """Free a value's name for another node, and return the new name of what its producer makes."""
        outputs, fresh = self.flow.producer[name].output, self.names.fresh(name)
        outputs[list(outputs).index(name)] = fresh
        self.flow.scope[fresh] = self.flow.scope[name]
        return fresh

    def connect(self, node: NodeProto, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """Give a node these inputs, and let it take over these outputs from whichever nodes make them now."""
        scope = self.flow.scope[node.output[0]]
        for name in filter(self.flow.producer.get, outputs):
            self.release(name)
        for name in node.output:
            self.flow.producer.pop(name, None)
        node.input[:], node.output[:] = inputs, outputs
        self.flow.producer |= dict.fromkeys(outputs, node)
        self.flow.scope |= dict.fromkeys(outputs, scope)
        self._edited = True

    def freeze(self, names: Iterable[str]) -> None:
        """Stop feeds from overriding the constants among these values, which a node is about to take in."""
        constants = (self.constants[name] for name in names if name in self.constants)
        self.remove_inputs({tensor.name for constant in constants for tensor in constant.tensors})

    def remove_inputs(self, names: set[str]) -> None:
        """Take initializers off the list of inputs."""
        self._inputs -= names
        drop(self.graph.input, names)

    def settle(self) -> Model:
        """Apply the edits so far and return the model. Any node that the caller holds is then stale."""
        if self._edited:
            rewire(self.graph, self._places)
            self._places, self._held, self._edited = {}, [], False
            vars(self).pop("flow", None)
        return self.model

    def finish(self) -> Model:
        """Return the settled model, with the function behind each of its MixQ ops."""
        define_ops(self.settle().proto)
        return self.model
