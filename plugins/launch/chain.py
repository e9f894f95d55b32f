"""Linear layers that follow each other in a run, as one node. One layer's product can then work for the next.

A chain exists only inside an op library. No model has one, and each of its layers computes what its own op defines.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import pairwise
from typing import Self

from onnx import FunctionProto

from mixq_onnx.ops import Op
from mixq_onnx.ops.prologues import PLAIN
from mixq_onnx.ops.schema import TOKENS, Schema, Tensor
from mixq_onnx.plugins.launch.description import Launch, Pointers, require
from mixq_onnx.plugins.launch.expressions import Value, maximum
from mixq_onnx.plugins.launch.handover import Handover, handover_between
from mixq_onnx.plugins.launch.layer import LayerSpec
from mixq_onnx.plugins.launch.linear_node import LinearNode
from mixq_onnx.plugins.launch.node import Node, Tactic, TokenNode
from mixq_onnx.plugins.launch.product import Hopper, Neighbours
from mixq_onnx.plugins.launch.tactics import quantizing_for, with_gates

_FEWEST_HANDED_OVER = 1024  # rows of a range. The launches of fewer are bound by latency, and not by memory.
_LINE_BYTES = 128


@dataclass(frozen=True)
class _ChainOp(Op):
    """It has the tensors through which the layers meet other nodes."""

    tensors_of_layers: Schema
    prefix, spellings = "MixQChain", {}

    @property
    def schema(self) -> Schema:
        return self.tensors_of_layers

    @property
    def version(self) -> str:
        raise TypeError("a chain is never stored")

    @property
    def min_opset(self) -> int:
        raise TypeError("a chain is never stored")

    def function(self, opset: int) -> FunctionProto:
        raise TypeError("a chain is never stored")


@dataclass(frozen=True)
class ChainSpec:
    """A tensor is named by its role and its layer's number, such as `y_0`. One that a layer makes keeps that name."""

    layers: tuple[LayerSpec, ...]
    wiring: tuple[tuple[str, ...], ...]
    """For each layer, the names of its inputs and then of its outputs."""
    outputs: tuple[str, ...]
    """What other nodes read. The layers' other results lie in the workspace."""

    @property
    def op_type(self) -> str:
        return " and ".join(layer.op_type for layer in self.layers)

    @property
    def dtype(self) -> int:
        return self.layers[0].dtype

    @cached_property
    def names(self) -> tuple[dict[str, str], ...]:
        """For each layer, its tensors' names by their roles."""
        pairs = zip(self.layers, self.wiring, strict=True)
        return tuple(dict(zip(layer.op.tensors, names, strict=True)) for layer, names in pairs)

    @cached_property
    def made(self) -> dict[str, Tensor]:
        """The results of all layers, each with its width as a number."""
        return {
            names[role]: Tensor(names[role], (TOKENS, layer.widths()[role]))
            for layer, names in zip(self.layers, self.names, strict=True)
            for role in layer.op.outputs
        }

    @cached_property
    def op(self) -> Op:
        inputs = (
            replace(tensor, name=names[tensor.name])
            for layer, names in zip(self.layers, self.names, strict=True)
            for tensor in layer.op.schema.inputs
            if names[tensor.name] not in self.made
        )
        return _ChainOp(Schema(tuple(inputs), tuple(self.made[name] for name in self.outputs)))


@dataclass(frozen=True)
class _Layer(LinearNode):
    """A layer whose inputs are numbered as those of its chain."""

    numbers: tuple[tuple[str, int], ...]

    def number_of(self, role: str) -> int:
        return dict(self.numbers)[role]


@dataclass(frozen=True)
class Linked:
    """The tactic of each layer, and between each two of them any handover."""

    tactics: tuple[Tactic, ...]
    handovers: tuple[Handover | None, ...]
    discards: bool = False
    """Whether a quantizing launch drops from L2 what only it reads, which spares memory from having it written back."""

    def __post_init__(self) -> None:
        require(self, len(self.handovers) == len(self.tactics) - 1, "a handover lies between two layers")
        is_plain = not (self.discards or any(self.handovers))
        require(self, is_plain or all(isinstance(each, Hopper) for each in self.tactics), "only hopper.cu does that")

    def launches(self, spec: ChainSpec, size: Value, at: Pointers, multiprocessors: Value) -> list[Launch]:
        launches, wiring = [], self._rewire(spec)
        for number, (whole, tactic, names) in enumerate(zip(_layers_of(spec), self.tactics, wiring, strict=True)):
            layer = replace(whole, spec=self.layer_as_launched(spec, number))
            own = {role: at[name] for role, name in names.items()}
            own |= {**layer.laid_out(size, at["shared"]), "settled": at["settled"]}
            if not isinstance(tactic, Hopper):
                launches += layer.launches_at(tactic, size, own)
                continue
            own, neighbours = dict(layer.with_sizes(size, own)), self._neighbours(spec, number, wiring)
            launches += tactic.launches(layer.spec, size, own, multiprocessors, neighbours)
            launches += layer.launches_for_heads(tactic, size, own)
        return launches

    def layer_as_launched(self, spec: ChainSpec, number: int) -> LayerSpec:
        """Return a layer less the step that the one before has taken over, and with the one that it takes over."""
        layer, (received, given) = spec.layers[number], (None, *self.handovers, None)[number : number + 2]
        layer = received.rest_of(layer) if received else layer
        return given.given_by(layer) if given else layer

    def _rewire(self, spec: ChainSpec) -> list[dict[str, str]]:
        """Return each layer's tensors by their roles, once products have taken over the Adds."""
        wiring = [dict(names) for names in spec.names]
        for (first, second), handover in zip(pairwise(wiring), self.handovers, strict=True):
            if handover is Handover.ADD:
                x, addend = second["x"], second.pop("addend")
                first["residual"] = addend if x == first["y"] else x
                first["y"] = second["x"] = second.pop("sum", first["y"])
        return wiring

    def _neighbours(self, spec: ChainSpec, number: int, wiring: Sequence[Mapping[str, str]]) -> Neighbours:
        layer = self.layer_as_launched(spec, number)
        is_private = number > 0 and wiring[number]["x"] == spec.names[number - 1]["y"]
        has_whole_lines = layer.widths()["x"] * layer.item_bytes % _LINE_BYTES == 0
        given = (*self.handovers, None)[number]
        activation = spec.layers[number + 1].fusion.prologue if given is Handover.GATE else PLAIN
        return Neighbours(activation, given is Handover.ADD, self.discards and is_private and has_whole_lines)


def _layers_of(spec: ChainSpec) -> list[_Layer]:
    numbers = {name: number for number, name in enumerate(spec.op.inputs)}
    return [
        _Layer(layer, tuple((role, numbers[name]) for role, name in names.items() if name in numbers))
        for layer, names in zip(spec.layers, spec.names, strict=True)
    ]


class Chain(TokenNode):
    spec: ChainSpec
    spec_type, tactic_types = ChainSpec, (Linked,)
    row_bounds = LinearNode.row_bounds
    is_only_in_runs = True

    @classmethod
    def of_layers(cls, layers: Sequence[tuple[Node, Sequence[int]]], needed: set[int]) -> tuple[Self, tuple[int, ...]]:
        """Join layers, each given with the numbers of its values. Other nodes read the `needed` values.

        Return the chain, and the numbers of its inputs and outputs.
        """
        made, numbers, wiring = dict[int, str](), dict[str, int](), []
        for place, (node, values) in enumerate(layers):
            by_role = dict(zip(node.op.tensors, values, strict=True))
            names = [made.get(value, f"{role}_{place}") for role, value in by_role.items()]
            made |= {by_role[role]: f"{role}_{place}" for role in node.op.outputs}
            numbers |= zip(names, values, strict=True)
            wiring.append(tuple(names))
        outputs = tuple(name for value, name in made.items() if value in needed)
        chain = cls(ChainSpec(tuple(node.spec for node, _ in layers), tuple(wiring), outputs))
        return chain, tuple(numbers[name] for name in chain.op.tensors)

    def any_size(self) -> Value:
        return LinearNode(self.spec.layers[0]).any_size()

    def named_sizes(self, size: Value) -> Mapping[str, Value]:
        return {TOKENS: size}

    def input_shapes(self, size: Value) -> dict[str, tuple[Value, ...]]:
        pairs = zip(_layers_of(self.spec), self.spec.names, strict=True)
        shapes = {names[role]: shape for layer, names in pairs for role, shape in layer.input_shapes(size).items()}
        return {name: shapes[name] for name in self.op.inputs}

    @property
    def most_tokens(self) -> int:
        return min(layer.most_tokens for layer in _layers_of(self.spec))

    def workspace_parts(self, size: Value) -> dict[str, Value]:
        spec, item_bytes = self.spec, self.spec.layers[0].item_bytes
        inside = {name: tensor for name, tensor in spec.made.items() if name not in spec.outputs}
        shared = reduce(maximum, (layer.workspace_bytes(size) for layer in _layers_of(spec)))
        return {"shared": shared} | {name: size * (int(each.shape[-1]) * item_bytes) for name, each in inside.items()}

    def candidates(self, rows: int, architecture: int, multiprocessors: int) -> Sequence[Tactic]:
        apart = [layer.candidates(rows, architecture, multiprocessors)[0] for layer in _layers_of(self.spec)]
        return [self.link(apart, rows, multiprocessors)]

    def link(self, apart: Sequence[Tactic], rows: int, multiprocessors: int) -> Linked:
        """Return the chain's tactic for a range of rows, from those that its layers would have on their own."""
        layers, tiles = self.spec.layers, [tactic for tactic in apart if isinstance(tactic, Hopper)]
        if rows < _FEWEST_HANDED_OVER or len(tiles) < len(apart):
            return Linked(tuple(apart), (None,) * (len(apart) - 1))
        handovers = tuple(handover_between(*pair) for pair in pairwise(layers))
        for number, handover in enumerate(handovers):
            if handover is Handover.GATE:
                tiles[number] = with_gates(tiles[number], layers[number], rows, multiprocessors)
            if handover:
                tiles[number + 1] = quantizing_for(tiles[number + 1], handover.rest_of(layers[number + 1]), rows)
        return Linked(tuple(tiles), handovers, discards=True)

    @property
    def takes_spare_rows(self) -> bool:
        return all(layer.takes_spare_rows for layer in _layers_of(self.spec))

    @property
    def needs_fp8(self) -> bool:
        return any(layer.needs_fp8 for layer in _layers_of(self.spec))
