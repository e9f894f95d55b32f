"""This module makes a model with an If, such as a merged decoder, into one that TensorRT can build.

An If's switch is the input that its condition only passes on or negates, such as `use_cache_branch`. If the condition
is computed in any other way, the condition itself is the switch.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
from onnx import GraphProto, NodeProto, helper, numpy_helper

from mixq_onnx.graph.constants import Constants
from mixq_onnx.graph.flow import Flow
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.prepare import is_mixq
from mixq_onnx.graph.surgery import rewire
from mixq_onnx.graph.types import rank
from mixq_onnx.graph.walk import (
    RESHAPES,
    Names,
    all_graphs,
    all_nodes,
    assign,
    attributes,
    initializers,
    is_op,
    reads,
    subgraphs,
)
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.wording import listed


def copy_for_each_scope(top: GraphProto, owns_its_inputs: Callable[[NodeProto], bool]) -> bool:
    """Copy the initializers that such nodes read in several scopes, one copy for each. Return whether any was.

    TensorRT refuses a quantized weight that two scopes read, but stores equal copies once in the engine.
    """
    stored = initializers(top)
    fed, names = {value.name for graph in all_graphs(top) for value in graph.input}, Names.of(top)
    by_scope: dict[str, dict[int, str]] = defaultdict(dict)
    for scope, graph in enumerate(list(all_graphs(top))):
        for node in filter(owns_its_inputs, graph.node):
            for position, name in enumerate(node.input):
                if name not in stored or name in fed:
                    continue
                copies = by_scope[name]
                if copies and scope not in copies:
                    top.initializer.append(stored[name])
                    top.initializer[-1].name = copies[scope] = names.fresh(name)
                node.input[position] = copies.setdefault(scope, name)
    return any(len(copies) > 1 for copies in by_scope.values())


def switches(model: Model) -> list[str]:
    """List the switches of the Ifs that hold MixQ nodes, in a prepared model."""
    top, found = model.proto.graph, _switches(model)
    holders = (node for node in all_nodes(top) if is_op(node, "If") and holds_mixq(node))
    return list(dict.fromkeys(found[node.input[0]][0] for node in holders))


def constant_switches(model: Model) -> dict[str, bool]:
    """Return the values of the switches that are stored, as a default is. TensorRT reads only the taken branch."""
    constants = Constants(model, {})
    return {name: bool(constants[name].read().item()) for name in switches(model) if name in constants}


def holds_mixq(node: NodeProto) -> bool:
    return any(is_mixq(inner.op_type) for body in subgraphs(node) for inner in all_nodes(body))


def take_branches(model: Model, values: Mapping[str, bool]) -> Model:
    """Return a prepared model in which each If that these switches decide is replaced by the branch that it takes.

    A switch that is an input becomes a constant, and the inputs that only the other branches read are gone.
    """
    if not values:
        return model
    found = _switches(model)
    known = list(dict.fromkeys(switch for switch, _ in found.values()))
    if unknown := [name for name in values if name not in known]:
        others = f"It can name {listed(known)}." if known else "The model has no If."
        raise MixQError(f"{model.name}: --branch names {listed(unknown)}, which chooses no branch of an If. {others}")
    if unclear := [name for name, value in values.items() if value not in (True, False)]:
        raise MixQError(f"the branch for '{unclear[0]}' is True or False, not {values[unclear[0]]!r}")
    model = model.copy()
    top = model.proto.graph
    needed = _needed(top)
    _inline(top, {name: bool(values[switch]) != flips for name, (switch, flips) in found.items() if switch in values})
    fixed = {value.name: (1,) * (rank(value.type) or 0) for value in top.input if value.name in values}
    constants = [numpy_helper.from_array(np.full(shape, values[name], bool), name) for name, shape in fixed.items()]
    assign(top.initializer, [*(tensor for tensor in top.initializer if tensor.name not in fixed), *constants])
    assign(top.input, [value for value in top.input if value.name not in fixed])
    rewire(top, {})
    unread = needed - _needed(top)
    assign(top.input, [value for value in top.input if value.name not in unread])
    return model


def _needed(top: GraphProto) -> set[str]:
    return {name for node in top.node for name in reads(node)} | {value.name for value in top.output}


def _switches(model: Model) -> dict[str, tuple[str, bool]]:
    """Map each If's condition to its switch, and to whether it is that switch's opposite."""
    top, found = model.proto.graph, {}
    flow, inputs = Flow(top), {value.name for value in top.input}
    for condition in (node.input[0] for node in all_nodes(top) if is_op(node, "If")):
        name, flips = condition, False
        while (node := flow.producer.get(name)) and is_op(node, "Not", "Identity", *RESHAPES):
            name, flips = node.input[0], flips != is_op(node, "Not")
        found[condition] = (name, flips) if name in inputs else (condition, False)
    return found


def _inline(top: GraphProto, conditions: Mapping[str, bool]) -> None:
    """Replace each If that has one of these conditions by the nodes of the branch that it takes."""
    for graph in reversed(list(all_graphs(top))):  # inner graphs first, as replacing a graph's nodes copies them
        nodes: list[NodeProto] = []
        for node in graph.node:
            if not is_op(node, "If") or node.input[0] not in conditions:
                nodes.append(node)
                continue
            branch = attributes(node)["then_branch" if conditions[node.input[0]] else "else_branch"]
            graph.initializer.extend(branch.initializer)
            results = ((inner.name, name) for inner, name in zip(branch.output, node.output, strict=True) if name)
            nodes += [*branch.node, *(helper.make_node("Identity", [inner], [name]) for inner, name in results)]
        assign(graph.node, nodes)
