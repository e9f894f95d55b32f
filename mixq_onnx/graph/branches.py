"""This module makes a model with an If, such as a merged decoder, into one that TensorRT can build.

An If's switch is the input that its condition only passes on or negates, such as `use_cache_branch`. If the condition
is computed in any other way, the condition itself is the switch.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping

import numpy as np
from onnx import GraphProto, NodeProto, numpy_helper

from mixq_onnx.graph.constants import Constants
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.types import rank
from mixq_onnx.graph.walk import (
    RESHAPES,
    all_graphs,
    all_nodes,
    attributes,
    drop,
    initializers,
    is_op,
    names_in,
    reads,
    subgraphs,
)
from mixq_onnx.ops.builder import is_mixq
from mixq_onnx.support.errors import MixQError
from mixq_onnx.support.wording import listed


def copy_for_each_scope(top: GraphProto, owns_its_inputs: Callable[[NodeProto], bool]) -> bool:
    """Copy the initializers that such nodes read in several scopes, one copy for each. Return whether any was.

    TensorRT refuses a quantized weight that two scopes read, but stores equal copies once in the engine.
    """
    stored = initializers(top)
    fed, names = {value.name for graph in all_graphs(top) for value in graph.input}, names_in(top)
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
    top, found = model.proto.graph, _switches(Editor(model))
    holders = (node for node in all_nodes(top) if is_op(node, "If") and holds_mixq(node))
    return list(dict.fromkeys(found[node.input[0]][0] for node in holders))


def constant_switches(model: Model) -> dict[str, bool]:
    """Return the values of the switches that are stored, as a default is. TensorRT reads only the taken branch."""
    constants = Constants(model)
    return {name: bool(constants[name].read().item()) for name in switches(model) if name in constants}


def holds_mixq(node: NodeProto) -> bool:
    return any(is_mixq(inner.op_type) for body in subgraphs(node) for inner in all_nodes(body))


def take_branches(model: Model, values: Mapping[str, bool]) -> Model:
    """Return a prepared model in which each If that these switches decide is replaced by the branch that it takes.

    A switch that is an input becomes a constant, and the inputs that only the other branches read are gone.
    """
    if not values:
        return model
    found = _switches(editor := Editor(model))
    known = list(dict.fromkeys(switch for switch, _ in found.values()))
    if unknown := [name for name in values if name not in known]:
        others = f"It can name {listed(known)}." if known else "The model has no If."
        raise MixQError(f"{model.name}: --branch names {listed(unknown)}, which chooses no branch of an If. {others}")
    if unclear := [name for name, value in values.items() if value not in (True, False)]:
        raise MixQError(f"the branch for '{unclear[0]}' is True or False, not {values[unclear[0]]!r}")
    top = editor.graph
    needed = _needed(top)
    for node in editor.nodes("If"):
        switch, flips = found[node.input[0]]
        if switch in values:
            _inline(editor, node, attributes(node)["then_branch" if values[switch] != flips else "else_branch"])
    fixed = {value.name: (1,) * (rank(value.type) or 0) for value in top.input if value.name in values}
    drop(top.initializer, fixed)
    for name, shape in fixed.items():
        editor.add_tensor(numpy_helper.from_array(np.full(shape, values[name], bool), name))
    editor.remove_inputs(set(fixed))
    editor.remove_inputs(needed - _needed(editor.settle().proto.graph))
    return editor.model


def _needed(top: GraphProto) -> set[str]:
    return {name for node in top.node for name in reads(node)} | {value.name for value in top.output}


def _switches(editor: Editor) -> dict[str, tuple[str, bool]]:
    """Map each If's condition to its switch, and to whether it is that switch's opposite."""
    inputs, found = {value.name for value in editor.graph.input}, {}
    for condition in (node.input[0] for node in editor.nodes("If")):
        name, flips = condition, False
        while (node := editor.flow.producer.get(name)) and is_op(node, "Not", "Identity", *RESHAPES):
            name, flips = node.input[0], flips != is_op(node, "Not")
        found[condition] = (name, flips) if name in inputs else (condition, False)
    return found


def _inline(editor: Editor, node: NodeProto, branch: GraphProto) -> None:
    """Put the nodes of one of an If's branches in its place."""
    b = editor.builder("branch")
    for inner, name in zip(branch.output, node.output, strict=True):
        b("Identity", inner.name, outputs=[name] if name else ())
    editor.graph.initializer.extend(branch.initializer)
    editor.replace(node, [*branch.node, *b.nodes])
