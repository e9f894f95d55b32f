"""In a built model, a run of MixQ nodes is one call of a function that holds them. This module writes and undoes that.

The op library takes such a call as one node. Any other runtime inlines the function.
"""

from collections.abc import Iterator, Sequence

from onnx import FunctionProto, ModelProto, NodeProto, helper

from mixq_onnx.graph.walk import all_graphs, assign
from mixq_onnx.ops import DOMAIN

RUN_PREFIX = "RunOfMixQ_"


def define_run(
    proto: ModelProto, name: str, nodes: Sequence[NodeProto], inputs: Sequence[str], outputs: Sequence[str]
) -> NodeProto:
    """Add a function that holds these nodes under their own names, and return the call that stands for them."""
    opsets = [entry for entry in proto.opset_import if entry.domain in ("", "ai.onnx", DOMAIN)]
    proto.functions.append(helper.make_function(DOMAIN, name, inputs, outputs, nodes, opsets))
    return helper.make_node(name, inputs, outputs, name, domain=DOMAIN)


def expand_runs(proto: ModelProto) -> None:
    """Put each run's nodes back in its place. Unlike ONNX's inliner, this keeps the names of layers and values."""
    runs = {function.name: function for function in proto.functions if _is_run(function.domain, function.name)}
    if not runs:
        return
    for graph in reversed(list(all_graphs(proto.graph))):  # inner graphs first, as replacing nodes copies them
        nodes: list[NodeProto] = []
        for node in graph.node:
            nodes += _body(node, runs[node.op_type]) if node.domain == DOMAIN and node.op_type in runs else [node]
        assign(graph.node, nodes)
    assign(proto.functions, [function for function in proto.functions if not _is_run(function.domain, function.name)])


def _is_run(domain: str, name: str) -> bool:
    return domain == DOMAIN and name.startswith(RUN_PREFIX)


def _body(call: NodeProto, function: FunctionProto) -> Iterator[NodeProto]:
    given = dict(zip(function.input, call.input, strict=False)) | dict(zip(function.output, call.output, strict=False))
    for inner in function.node:
        node = NodeProto()
        node.CopyFrom(inner)
        for names in (node.input, node.output):
            names[:] = [given.get(name, name) for name in names]
        yield node
