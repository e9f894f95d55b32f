"""This pass makes each run of MixQ nodes one node, so that ONNX Runtime calls the op library once for all of them.

It is the last step before a GPU session or a built folder. A run takes nodes of any family, in the graph's order. Other
nodes that lie among them go before the run, or after it if they need its results. The run ends at the first MixQ node
that needs one of the latter.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from onnx import GraphProto, NodeProto, helper

from mixq_onnx.graph.model import Model
from mixq_onnx.graph.runs import RUN_PREFIX, define_run
from mixq_onnx.graph.shapes.prover import Shapes
from mixq_onnx.graph.types import rank, value_types
from mixq_onnx.graph.walk import all_graphs, assign, drop, reads, sort_nodes
from mixq_onnx.plugins.launch.checks import checked_nodes
from mixq_onnx.plugins.launch.node import Node
from mixq_onnx.plugins.launch.run import Run, Step

_MOST_HELD = 12
"""The values that a run takes from other nodes or leaves for them. They all need memory at once."""


@dataclass(frozen=True)
class _Use:
    """How a node uses a value. All nodes in a run must agree on it."""

    element_type: int
    is_length: bool


@dataclass
class _Group:
    """A run while it grows."""

    members: list[tuple[NodeProto, Node]] = field(default_factory=list)
    uses: dict[str, _Use] = field(default_factory=dict)
    made: set[str] = field(default_factory=set)
    later: set[str] = field(default_factory=set)
    """What other nodes make from the run's results."""
    held: set[str] = field(default_factory=set)

    def can_take(self, proto: NodeProto, node: Node, computed: set[str]) -> bool:
        inputs = dict(zip(node.op.inputs, proto.input, strict=True))
        checked_first = [inputs[role] for role in node.value_bounds(node.any_size())]
        return (
            self.later.isdisjoint(proto.input)
            and self.made.isdisjoint(checked_first)
            and all(self.uses.get(name, use) == use for name, use in _uses(proto, node))
            and len(self.held | (computed.intersection(proto.input) - self.made)) <= _MOST_HELD
        )

    def take(self, proto: NodeProto, node: Node, computed: set[str]) -> None:
        self.members.append((proto, node))
        self.uses.update(_uses(proto, node))
        self.held |= computed.intersection(proto.input) - self.made
        self.made.update(proto.output)

    def pass_by(self, proto: NodeProto) -> None:
        """Note a node that stays outside."""
        needed = reads(proto)
        if not (self.made.isdisjoint(needed) and self.later.isdisjoint(needed)):
            self.later.update(proto.output)
            self.held |= self.made.intersection(needed)


def group_runs(prepared: Model) -> tuple[Model, list[Run]]:
    """Return a copy in which each run of two or more MixQ nodes is one node, and those runs for the op library."""
    model, runs, results = prepared.copy(), [], []
    nodes = {proto.output[0]: node for proto, node in checked_nodes(prepared)}
    for graph in reversed(list(all_graphs(model.proto.graph))):  # inner graphs first, as replacing nodes copies them
        readers = Counter(name for proto in graph.node for name in reads(proto))
        readers.update(value.name for value in graph.output)
        calls, joined = {}, set[str]()
        for group in _groups(graph, nodes):
            inside = Counter(name for proto, _ in group.members for name in reads(proto))
            inputs = [name for name in group.uses if name not in group.made]
            outputs = [name for name in group.uses if name in group.made and readers[name] > inside[name]]
            if len(group.members) < 2 or not outputs:
                continue
            runs.append(run := _described(group, inputs, outputs))
            members = [proto for proto, _ in group.members]
            calls[members[-1].output[0]] = define_run(model.proto, run.name, members, inputs, outputs)
            joined.update(proto.output[0] for proto in members[:-1])
            results.append({name: group.uses[name].element_type for name in outputs})
        kept = (proto for proto in graph.node if joined.isdisjoint(proto.output))
        assign(graph.node, [calls.get(proto.output[0], proto) if proto.output else proto for proto in kept])
    sort_nodes(model.proto.graph)
    _state_shapes(model, prepared, {name: kind for result in results for name, kind in result.items()})
    return model, runs


def _groups(graph: GraphProto, nodes: Mapping[str, Node]) -> Iterator[_Group]:
    group = _Group()
    computed = {name for proto in graph.node if proto.input for name in proto.output}
    for proto in graph.node:
        node = nodes.get(proto.output[0]) if proto.output else None
        if not node or _uses_a_value_in_two_ways(proto, node):
            group.pass_by(proto)
            continue
        if not group.can_take(proto, node, computed):
            yield group
            group = _Group()
        group.take(proto, node, computed)
    yield group


def _uses(proto: NodeProto, node: Node) -> Iterator[tuple[str, _Use]]:
    for name, tensor in zip((*proto.input, *proto.output), node.op.tensors.values(), strict=True):
        yield name, _Use(tensor.type_in(node.spec.dtype), tensor.is_length)


def _uses_a_value_in_two_ways(proto: NodeProto, node: Node) -> bool:
    return len({*_uses(proto, node)}) > len({*proto.input, *proto.output})


def _described(group: _Group, inputs: list[str], outputs: list[str]) -> Run:
    """Number a run's values. Its name follows from all that it does, so no library mistakes another run for it."""
    numbers = {name: number for number, name in enumerate(dict.fromkeys([*inputs, *outputs, *group.uses]))}
    steps = tuple(Step(node, tuple(numbers[name] for name in (*p.input, *p.output))) for p, node in group.members)
    name = RUN_PREFIX + hashlib.sha256(repr((inputs, outputs, steps)).encode()).hexdigest()[:16]
    types = tuple(group.uses[value].element_type for value in numbers)
    lengths = tuple(numbers[value] for value in inputs if group.uses[value].is_length)
    return Run(name, len(inputs), len(outputs), types, lengths, steps)


def _state_shapes(model: Model, prepared: Model, types: Mapping[str, int]) -> None:
    """State the rank and the fixed sizes of the runs' outputs, for ONNX Runtime's own rewrites of later nodes."""
    shapes = None
    for graph in all_graphs(model.proto.graph):
        stated = {value.name for value in graph.value_info if rank(value.type) is not None}
        stated |= {value.name for value in graph.output}
        for name in [name for proto in graph.node for name in proto.output if name in types and name not in stated]:
            shapes = shapes or Shapes(prepared, value_types(prepared))
            if shapes.rank(name) is not None:
                dims = [dim if isinstance(dim, int) else None for dim in shapes[name].dims]
                drop(graph.value_info, {name})
                graph.value_info.append(helper.make_tensor_value_info(name, types[name], dims))
