"""This module limits a model's structure, far above real use, so that later passes can't run away."""

from onnx import FunctionProto, ModelProto, NodeProto

from mixq_onnx.graph.walk import Body, subgraphs
from mixq_onnx.support.errors import MixQError

MAX_NESTING = 24
"""Subgraphs and function calls within each other."""
MAX_NODES = 1_000_000
"""With every function call expanded."""

FunctionId = tuple[str, str, str]


def function_id(item: FunctionProto | NodeProto) -> FunctionId:
    """Return what a function is known by, or what a node calls."""
    return item.domain, item.name if isinstance(item, FunctionProto) else item.op_type, item.overload


def too_deep(name: str) -> MixQError:
    return MixQError(f"{name} nests subgraphs or function calls more than {MAX_NESTING} deep, which is the limit")


def check_limits(model: ModelProto, name: str) -> None:
    functions = {function_id(function): function for function in model.functions}
    known: dict[tuple[FunctionId, int], int] = {}

    def count(body: Body, depth: int) -> int:
        if depth > MAX_NESTING:
            raise too_deep(name)
        total = len(body.node)
        for node in body.node:
            total += sum(count(graph, depth + 1) for graph in subgraphs(node))
            if (called := function_id(node)) in functions:
                if (called, depth) not in known:
                    known[called, depth] = count(functions[called], depth + 1)
                total += known[called, depth]
        return total

    if count(model.graph, 0) > MAX_NODES:
        raise MixQError(f"{name} has more than {MAX_NODES:,} nodes with its functions expanded, which is the limit")
