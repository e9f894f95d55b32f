"""This module finds the nodes that a runtime's own kernels run between two of ours."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnx import NodeProto

from mixq_onnx.graph.model import Model
from mixq_onnx.graph.walk import RESHAPES, all_nodes, is_op
from mixq_onnx.ops import op_of
from mixq_onnx.ops.builder import is_mixq
from mixq_onnx.ops.lowered import LoweredOp


@dataclass(frozen=True)
class Gap:
    """A gap is the nodes that lead from layers or attention nodes to a later one, and are in no earlier gap."""

    nodes: tuple[NodeProto, ...]
    """In the graph's order, without those that only give a tensor another shape."""
    after: tuple[NodeProto, ...]
    before: NodeProto


@dataclass(frozen=True, kw_only=True)
class Outside:
    """This sums up the gaps that have one cause. docs/fusion.md describes the fields."""

    places: tuple[str, ...]
    ops: dict[str, int]
    reason: str
    cure: str | None


def find_gaps(model: Model) -> list[Gap]:
    """List a prepared model's gaps. What comes before its first layer or after its last is in none."""
    nodes, gaps = list(all_nodes(model.proto.graph)), []
    makers: dict[str, int] = {}  # only of the values that follow from a layer or an attention node
    claimed: set[int] = set()
    for number, node in enumerate(nodes):
        if _is_main(node):
            reached = _claim(node, nodes, makers, claimed)
            if inside := tuple(each for each in reached if _is_the_runtimes(each)):
                gaps.append(Gap(inside, tuple(filter(_is_main, reached)), node))
        if _is_main(node) or any(name in makers for name in _contents_read(node)):
            makers |= dict.fromkeys(filter(None, node.output), number)
    return gaps


def _claim(last: NodeProto, nodes: Sequence[NodeProto], makers: dict[str, int], claimed: set[int]) -> list[NodeProto]:
    """Return the unclaimed nodes that lead up to one, and the layers or attention nodes from which they start."""
    reached, pending = set(), list(last.input)
    for name in pending:
        if name in makers and (number := makers[name]) not in claimed:
            reached.add(number)
            if not _is_main(nodes[number]):
                claimed.add(number)
                pending += _contents_read(nodes[number])
    return [nodes[number] for number in sorted(reached)]


def _is_main(node: NodeProto) -> bool:
    """Return whether a node is one of ours that blocks are made of, and not a small op of a model's ends."""
    return (op := op_of(node.op_type)) is not None and not isinstance(op, LoweredOp)


def _is_the_runtimes(node: NodeProto) -> bool:
    return not is_mixq(node.op_type) and not is_op(node, *RESHAPES, "Identity")


def _contents_read(node: NodeProto) -> Sequence[str]:
    return () if is_op(node, "Shape", "Size") else node.input[:1] if is_op(node, "CastLike") else node.input
