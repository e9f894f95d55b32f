"""This module meets the demands that ONNX Runtime's generation ops, such as BeamSearch, make of their bodies."""

from onnx import GraphProto, NodeProto, helper

from mixq_onnx.graph.walk import all_nodes, defined, drop, is_op, names_in, outer_reads, reads, subgraphs
from mixq_onnx.ops.builder import Names


def fixed_names(node: NodeProto, body: GraphProto) -> list[str]:
    """List the inputs and outputs of a body that its op knows by name, as ONNX Runtime's BeamSearch does."""
    return [] if is_op(node, node.op_type) else [value.name for value in (*body.input, *body.output)]


def set_apart(body: GraphProto, name: str, names: Names) -> None:
    """Put an Identity between a body's input or output and its other nodes, which then use a name of their own."""
    users = [node for node in body.node if name in (*reads(node), *node.output)]
    if not users or (len(users) == 1 and is_op(users[0], "Identity")):
        return
    own, is_input = names.fresh(name), any(value.name == name for value in body.input)
    _rename(body, name, own)
    if is_input:
        body.node.insert(0, helper.make_node("Identity", [name], [own]))
    else:
        body.node.append(helper.make_node("Identity", [own], [name]))


def _rename(graph: GraphProto, old: str, new: str) -> None:
    """Rename a value in a graph's nodes, and in the subgraphs that have no value of that name themselves."""
    for node in graph.node:
        for field in (node.input, node.output):
            field[:] = [new if name == old else name for name in field]
        for inner in subgraphs(node):
            if old not in defined(inner):
                _rename(inner, old, new)


def return_weights(top: GraphProto) -> None:
    """Move into its bodies each weight that only some of a generation op's bodies read. Do this last, to run or save.

    The op hands every body all the outer values that any of them reads, and fails if a body doesn't take them all.
    """
    searches = [node for node in all_nodes(top) if not is_op(node, node.op_type) and len(list(subgraphs(node))) > 1]
    if not searches:
        return
    stored, names, moved = {tensor.name: tensor for tensor in top.initializer}, names_in(top), set()
    for node in searches:
        read = [outer_reads(body) for body in subgraphs(node)]
        common = set(read[0]).intersection(*read)
        for body, own in zip(subgraphs(node), read, strict=True):
            for name in (name for name in own if name in stored and name not in common):
                body.initializer.append(stored[name])
                copy = body.initializer[-1]
                copy.name = names.fresh(name)
                _rename(body, name, copy.name)
                moved.add(name)
    moved -= {*(name for node in top.node for name in reads(node)), *(v.name for v in (*top.input, *top.output))}
    drop(top.initializer, moved)
