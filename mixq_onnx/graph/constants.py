"""This module is the one evaluator of what follows from stored tensors alone, such as a weight behind a Transpose."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, TypeProto, ValueInfoProto, helper, numpy_helper

from mixq_onnx.graph.model import Model, dtype_of
from mixq_onnx.graph.types import static_shape, value_types
from mixq_onnx.graph.walk import all_nodes, attributes, initializers, is_op, opset_of
from mixq_onnx.support.errors import MixQError

_FOLDABLE = (
    *("Constant", "ConstantOfShape", "Identity", "Cast", "CastLike", "Transpose", "Reshape", "Flatten", "Squeeze"),
    *("Unsqueeze", "Expand", "Concat", "Split", "Slice", "Gather", "Shape", "Add", "Sub", "Mul", "Div", "Neg", "Sqrt"),
)
_OPSET = 18

_Evaluator = Callable[[Mapping[str, np.ndarray]], np.ndarray]


@dataclass(frozen=True, eq=False)
class Constant:
    """A constant is known without running the model, and is computed only when it is read."""

    name: str
    tensors: tuple[TensorProto, ...] = field(repr=False)
    """The initializers that it comes from."""
    nodes: tuple[NodeProto, ...] = field(repr=False)
    model: Model = field(repr=False)

    def read(self) -> np.ndarray:
        values = {tensor.name: self.model.weights.array(tensor) for tensor in self.tensors}
        if not self.nodes:
            return values[self.name]
        if len(self.nodes) == 1 and (tensor := literal(self.nodes[0])):
            return self.model.weights.array(tensor)
        try:
            return _evaluator(self.nodes, values, self.name, opset_of(self.model.proto))(values)
        except (ValueError, TypeError, LookupError, RuntimeError) as error:
            raise MixQError(f"{self.model.name}: the constant {self.name!r} can't be computed: {error}") from error


class Constants:
    """This maps the name of each constant of a prepared model, at any depth, to its `Constant`."""

    def __init__(self, model: Model, also: Sequence[str] = ()) -> None:
        """`also` names further ops to compute."""
        self._model, self._tensors = model, initializers(model.proto.graph)
        self._producers: dict[str, tuple[int, NodeProto]] = {}
        for index, node in enumerate(all_nodes(model.proto.graph)):
            if not is_op(node, *_FOLDABLE, *also) or any(each.name == "sparse_value" for each in node.attribute):
                continue
            if is_op(node, "CastLike") and (like := self.types.get(node.input[1])) and like.tensor_type.elem_type:
                # Its second input is often an activation, but only lends its type.
                node = helper.make_node("Cast", node.input[:1], node.output, to=like.tensor_type.elem_type)
            if all(name in self for name in node.input if name):
                self._producers |= dict.fromkeys(node.output, (index, node))

    @cached_property
    def types(self) -> dict[str, TypeProto]:
        return value_types(self._model)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors or name in self._producers

    def __getitem__(self, name: str) -> Constant:
        nodes, stored = sources([name], self._tensors, self._producers)
        return Constant(name, tuple(self._tensors[each] for each in stored), tuple(nodes), self._model)

    def describe(self, name: str) -> tuple[tuple[int, ...], np.dtype]:
        """Return a constant's shape and type. It is read only where ONNX can't infer them."""
        kind = self.types.get(name)
        if kind and kind.tensor_type.elem_type and (shape := static_shape(kind)) is not None:
            return shape, dtype_of(kind.tensor_type.elem_type)
        array = self[name].read()
        return array.shape, array.dtype


def evaluate_op(op_type: str, operands: Sequence[np.ndarray], **options: int) -> np.ndarray:
    """Return what one standard op gives for these constants, rounded as a graph would round it."""
    with np.errstate(all="ignore"):
        return _op_evaluator(op_type, len(operands), **options)(dict(zip("abc", operands, strict=False)))


def evaluate_nodes(nodes: Sequence[NodeProto], inputs: Mapping[str, np.ndarray], output: str, opset: int) -> np.ndarray:
    """Return one value that these standard nodes give."""
    with np.errstate(all="ignore"):
        return _evaluator(nodes, inputs, output, opset)(inputs)


@cache
def _op_evaluator(op_type: str, count: int, **options: Any) -> _Evaluator:
    inputs = list("abc"[:count])
    return _evaluator([helper.make_node(op_type, inputs, ["y"], **options)], inputs, "y", _OPSET)


def _evaluator(nodes: Sequence[NodeProto], inputs: Iterable[str], output: str, opset: int) -> _Evaluator:
    """Return a function that runs these nodes in ONNX's reference implementation."""
    from onnx.reference import ReferenceEvaluator

    graph = helper.make_graph(
        nodes, "constant", [ValueInfoProto(name=x) for x in inputs], [ValueInfoProto(name=output)]
    )
    reference: Any = ReferenceEvaluator(graph, {"": opset})
    return lambda values: np.asarray(reference.run(None, values)[0])


def literal(node: NodeProto) -> TensorProto | None:
    """Return the tensor or the integers that a Constant node holds."""
    given = attributes(node) if is_op(node, "Constant") else {}
    integers = given.get("value_int", given.get("value_ints"))
    return given.get("value") if integers is None else numpy_helper.from_array(np.array(integers, np.int64))


def sources(
    names: Iterable[str], stored: Container[str], producers: Mapping[str, tuple[int, NodeProto]]
) -> tuple[list[NodeProto], list[str]]:
    """Return the nodes and the initializers behind these constants. `producers` gives each node with its position."""
    nodes, found, pending = {}, {}, list(names)
    while pending:
        if (name := pending.pop()) in stored:
            found[name] = True
        elif name in producers and (index := producers[name][0]) not in nodes:
            nodes[index] = producers[name][1]
            pending += filter(None, reversed(nodes[index].input))
    return [nodes[index] for index in sorted(nodes)], list(found)
