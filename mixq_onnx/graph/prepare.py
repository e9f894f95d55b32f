"""This module brings a model into the one form that every later pass assumes, without changing what it computes.

- Functions that hold a matrix product are inlined, since each call has its own weights and statistics.
- Nodes are in order. No two values, and no two named nodes, share a name at any depth. Only the inputs and
  outputs of the bodies of BeamSearch and its kin may, and then nothing but an Identity touches them.
- Sparse tensors are dense.
- Every lazy tensor is an initializer of the top graph.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from onnx import GraphProto, ModelProto, TensorProto, helper, inliner

from mixq_onnx.graph.generation import fixed_names, return_weights, set_apart
from mixq_onnx.graph.limits import FunctionId, function_id
from mixq_onnx.graph.model import Model, byte_size, is_lazy
from mixq_onnx.graph.save import ONE_FILE_LIMIT
from mixq_onnx.graph.sparse import densify
from mixq_onnx.graph.walk import (
    all_graphs,
    all_nodes,
    assign,
    defined,
    drop,
    is_op,
    names_in,
    reads,
    sort_nodes,
    stored_names,
    subgraphs,
)
from mixq_onnx.ops.builder import is_mixq
from mixq_onnx.support.errors import MixQError


def prepare(model: Model) -> Model:
    proto = model.copy().proto
    proto = _inline(proto, _functions_with_layers(proto))
    try:
        sort_nodes(proto.graph)
    except ValueError as error:
        raise MixQError(f"{model.name} is not a valid model: {error}") from error
    known = set(defined(proto.graph))
    needed = [name for node in proto.graph.node for name in reads(node)] + [value.name for value in proto.graph.output]
    if missing := [name for name in needed if name not in known]:
        raise MixQError(f"{model.name} is not a valid model: nothing produces {missing[0]!r}")
    make_unique(proto.graph)
    densify(replace(model, proto=proto))
    _hoist(proto.graph)
    model.weights.embed_nested(proto)
    if proto.ir_version < 4:
        # Such a version had to list every initializer as an input. From 4 on, that would make them overridable.
        proto.ir_version = 4
        stored = set(stored_names(proto.graph))
        drop(proto.graph.input, stored)
    return replace(model, proto=proto)


def fill_bodies(model: Model) -> None:
    """Put weights back into the bodies of BeamSearch and its kin, so that a prepared model can be run from memory."""
    return_weights(model.proto.graph)
    inner = [tensor for body in list(all_graphs(model.proto.graph))[1:] for tensor in body.initializer]
    if sum(map(byte_size, inner)) > ONE_FILE_LIMIT:
        raise MixQError(
            f"{model.name} has over 2 GB of weights in the bodies of a generation op, too much to run on samples. "
            "It can be quantized with --scheme w8a16 and no --calib."
        )
    model.weights.embed_nested(model.proto)


def inline_all(model: Model, *, ours_too: bool = False) -> Model:
    """Return a copy of a prepared model with no functions left but MixQ's."""
    proto = model.copy().proto
    proto = _inline(proto, [function_id(f) for f in proto.functions if ours_too or not is_mixq(f.name)])
    make_unique(proto.graph)
    return replace(model, proto=proto)


def _inline(proto: ModelProto, functions: Collection[FunctionId]) -> ModelProto:
    """Inline one level at a time, since ONNX's inliner ignores default attributes that a call doesn't state."""
    pending = set(functions)
    while pending:
        bodies = {function_id(function): function for function in proto.functions if function_id(function) in pending}
        inner = {function_id(node) for function in bodies.values() for node in all_nodes(function)}
        outermost = pending - inner or pending  # functions that only call each other are never used
        for node in all_nodes(proto.graph):
            if function_id(node) in bodies:
                given = {attribute.name for attribute in node.attribute}
                node.attribute.extend(a for a in bodies[function_id(node)].attribute_proto if a.name not in given)
        _align_opsets(proto)
        proto = inliner.inline_selected_functions(proto, [(domain, name) for domain, name, _ in outermost])
        pending -= outermost
    return proto


def _align_opsets(proto: ModelProto) -> None:
    """A valid function's operators mean the same in its opset and the model's, but the inliner wants equal numbers."""
    versions = {entry.domain: entry.version for entry in proto.opset_import}
    for entry in (entry for function in proto.functions for entry in function.opset_import):
        if entry.domain not in versions:
            versions[entry.domain] = entry.version
            proto.opset_import.append(entry)
        entry.version = versions[entry.domain]


def _functions_with_layers(proto: ModelProto) -> set[FunctionId]:
    found: set[FunctionId] = set()
    while True:
        more = {
            function_id(function)
            for function in proto.functions
            if not is_mixq(function.name)
            and any(is_op(node, "MatMul", "Gemm") or function_id(node) in found for node in all_nodes(function))
        }
        if more == found:
            return found
        found = more


def make_unique(top: GraphProto) -> None:
    """Rename what repeats a name. The top graph's values keep theirs, as does what a runtime looks up by name."""
    names = names_in(top)
    counts = Counter(name for graph in all_graphs(top) for name in defined(graph))
    for node in reversed(list(all_nodes(top))):  # inner graphs first, as replacing a graph's nodes copies them
        for body in subgraphs(node):
            for name in fixed_names(node, body):
                if counts[name] > 1:
                    set_apart(body, name, names)
    seen = {name for node in all_nodes(top) for body in subgraphs(node) for name in fixed_names(node, body)}

    def visit(graph: GraphProto, outer: dict[str, str], fixed: Collection[str]) -> None:
        local = {name: name if name in fixed else names.fresh(name) for name in defined(graph) if name in seen}
        seen.update(defined(graph))
        renamed = outer | local
        sparse = [tensor.values for tensor in graph.sparse_initializer]
        for item in [*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse] if renamed else []:
            item.name = renamed.get(item.name, item.name)
        for node in graph.node:
            for field in (node.input, node.output) if renamed else ():
                field[:] = [renamed.get(name, name) for name in field]
            for inner in subgraphs(node):
                visit(inner, renamed, fixed_names(node, inner))

    visit(top, {}, set(defined(top)))
    node_names: set[str] = set()
    for node in all_nodes(top):
        if node.name and node.name in node_names:  # ONNX Runtime refuses these
            node.name = names.fresh(node.name)
        node_names.add(node.name)


def _hoist(top: GraphProto) -> None:
    names = names_in(top)
    hoisted: list[TensorProto] = []
    for graph in reversed(list(all_graphs(top))):  # inner graphs first, as replacing a graph's nodes copies them
        tensors = []
        if graph is not top:
            tensors = [tensor for tensor in graph.initializer if is_lazy(tensor)]
            moved = {tensor.name for tensor in tensors}
            drop(graph.initializer, moved)
            drop(graph.input, moved)
        nodes = []
        for node in graph.node:
            if is_op(node, "Constant") and node.attribute and is_lazy(node.attribute[0].t):
                node.attribute[0].t.name = node.output[0]
                tensors.append(node.attribute[0].t)
            else:
                nodes.append(node)
        outputs = {value.name for value in graph.output}
        for tensor in tensors:
            if tensor.name in outputs:  # a graph must produce its own outputs
                output, tensor.name = tensor.name, names.fresh(tensor.name)
                nodes.insert(0, helper.make_node("Identity", [tensor.name], [output]))
        if tensors:
            moved = {tensor.name for tensor in tensors}
            drop(graph.value_info, moved)
            assign(graph.node, nodes)
        hoisted += tensors
    top.initializer.extend(hoisted)
