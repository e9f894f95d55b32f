"""This module cuts a prepared model into stages whose weights fit in memory together."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from onnx import GraphProto, NodeProto, TypeProto

from mixq_onnx.graph.constants import sources
from mixq_onnx.graph.model import Model, byte_size, dtype_of, is_lazy
from mixq_onnx.graph.types import value_types
from mixq_onnx.graph.walk import all_graphs, all_nodes, attributes, is_op, reads, stored_names, subgraphs


@dataclass(frozen=True)
class Stage:
    nodes: tuple[NodeProto, ...]
    stored: tuple[str, ...]
    """The initializers that it reads."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    """What later steps read."""
    results: tuple[str, ...]
    """What the model returns."""
    live: frozenset[str]
    """Every value that is still to be read afterwards."""


@dataclass(frozen=True)
class Arm:
    steps: tuple["Step", ...]
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Branch:
    """A branch is an If too large for one stage, as in a merged decoder. Each sample goes through one arm's stages."""

    node: NodeProto
    arms: dict[bool, Arm]
    live: frozenset[str]


Step = Stage | Branch


def count_stages(steps: Iterable[Step]) -> int:
    return sum(1 if isinstance(s, Stage) else sum(count_stages(arm.steps) for arm in s.arms.values()) for s in steps)


class Cutter:
    def __init__(self, model: Model, watched: Collection[str], stage_bytes: int, starts: Collection[str] = ()) -> None:
        """`watched` names the outputs of the nodes that must be run even if their inputs are constant.

        `starts` names the outputs of nodes that should each begin a stage.
        """
        top = model.proto.graph
        self._limit, self._starts = stage_bytes, starts
        self._sizes = {tensor.name: byte_size(tensor) for tensor in top.initializer if is_lazy(tensor)}
        self._stored = {name for graph in all_graphs(top) for name in stored_names(graph)}
        self._uncuttable = {name for name, kind in value_types(model).items() if not _can_spill(kind)}
        # Constant nodes are repeated in each stage that needs them. Otherwise a transposed weight would be stored for
        # every sample.
        self._constant: dict[str, tuple[int, NodeProto]] = {}
        for index, node in enumerate(all_nodes(top)):
            varies = any(subgraphs(node)) or node.op_type.startswith(("Random", "Bernoulli", "Multinomial"))
            if not varies and all(map(self._is_constant, reads(node))) and not any(o in watched for o in node.output):
                self._constant |= dict.fromkeys(filter(None, node.output), (index, node))
        self.results = {value.name for value in top.output}
        """The model's outputs, also under the names that they have inside branches."""
        self.steps = self._cut(top, frozenset())

    def _is_constant(self, name: str) -> bool:
        return name in self._stored or name in self._constant

    def _bytes(self, stored: Iterable[str]) -> int:
        return sum(self._sizes.get(name, 0) for name in stored)

    def _cut(self, graph: GraphProto, needed: frozenset[str]) -> tuple[Step, ...]:
        """`needed` is what must still be at hand after this graph."""
        nodes = [node for node in graph.node if not any(name in self._constant for name in node.output)]
        # Outputs that no node computes from the samples are fetched from the last stage.
        fixed = [value.name for value in graph.output if self._is_constant(value.name)]
        groups = self._groups(nodes, needed)
        if fixed and (not groups or isinstance(groups[-1], NodeProto)):
            groups.append([])
        steps: list[Step] = []
        live = needed
        for group in reversed(groups):
            if isinstance(group, NodeProto):
                steps.append(self._branch(group, live))
                live = live - set(group.output) | {name for name in reads(group) if not self._is_constant(name)}
            else:
                stage = self._stage(group, fixed if not steps else [], live)
                steps.append(stage)
                live = live - set(stage.outputs) | set(stage.inputs)
        return tuple(reversed(steps))

    def _groups(self, nodes: Sequence[NodeProto], needed: frozenset[str]) -> list[list[NodeProto] | NodeProto]:
        last_read = {name: index for index, node in enumerate(nodes) for name in reads(node)}
        last_read |= dict.fromkeys(needed, len(nodes))
        groups: list[list[NodeProto] | NodeProto] = []
        current: list[NodeProto] = []
        held: set[str] = set()
        uncut_until = -1
        for index, node in enumerate(nodes):
            weights = {name for name in sources(reads(node), self._stored, self._constant)[1] if name in self._sizes}
            can_cut = uncut_until < index
            branches = can_cut and self._can_branch(node) and self._bytes(weights) > self._limit
            is_full = held and weights - held and self._bytes(held | weights) > self._limit
            if current and can_cut and (branches or is_full or any(name in self._starts for name in node.output)):
                groups.append(current)
                current, held = [], set()
            if branches:
                groups.append(node)
                continue
            current.append(node)
            held |= weights
            uncut_until = max([uncut_until, *(last_read.get(o, -1) for o in node.output if o in self._uncuttable)])
        return [*groups, current] if current else groups

    def _can_branch(self, node: NodeProto) -> bool:
        return is_op(node, "If") and not self._is_constant(node.input[0]) and self._uncuttable.isdisjoint(node.output)

    def _stage(self, nodes: list[NodeProto], fixed: list[str], live: frozenset[str]) -> Stage:
        made = dict.fromkeys([*(name for node in nodes for name in node.output if name), *fixed])
        read = dict.fromkeys(name for node in nodes for name in reads(node))
        constants, stored = sources([*read, *fixed], self._stored, self._constant)
        return Stage(
            nodes=(*constants, *nodes),
            stored=tuple(stored),
            inputs=tuple(name for name in read if name not in made and not self._is_constant(name)),
            outputs=tuple(name for name in made if name in live),
            results=tuple(name for name in made if name in self.results),
            live=live,
        )

    def _branch(self, node: NodeProto, live: frozenset[str]) -> Branch:
        arms = {}
        for taken, attribute in ((True, "then_branch"), (False, "else_branch")):
            graph = attributes(node)[attribute]
            inner = dict(zip(node.output, (value.name for value in graph.output), strict=True))
            self.results |= {name for outer, name in inner.items() if outer in self.results}
            needed = frozenset(inner.get(name, name) for name in live)
            arms[taken] = Arm(self._cut(graph, needed), tuple(value.name for value in graph.output))
        return Branch(node, arms, live)


def _can_spill(kind: TypeProto) -> bool:
    """Return whether a value can wait on disk as a plain array. One of unknown type is taken to be a tensor."""
    if not kind.HasField("tensor_type"):
        return kind.WhichOneof("value") is None
    element = kind.tensor_type.elem_type
    return not element or (dtype_of(element).isbuiltin == 1 and dtype_of(element).kind != "O")
