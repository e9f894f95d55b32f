"""This module changes a model's opset by converting its nodes.

ONNX's converter drops metadata, renames dynamic dimensions, and gives new values in a subgraph names that the outer
graph has too. So it sees only the nodes, of all scopes in one list, with stand-ins for everything else.
That includes the operators that ONNX Runtime adds to the standard domain, which mean the same in every opset.
"""

from collections.abc import Iterator, Sequence

import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper, version_converter

from mixq_onnx.graph.functions import define_ops
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.prepare import inline_all, make_unique
from mixq_onnx.graph.schemas import is_standard
from mixq_onnx.graph.shapes.prover import Shapes
from mixq_onnx.graph.types import rank, value_types
from mixq_onnx.graph.walk import all_graphs, all_nodes, assign, defined, is_op, opset_of, stored_names, subgraphs
from mixq_onnx.support.errors import MixQError

_STAND_IN = "mixq.stand_in"  # the converter leaves other domains alone
_STABLE_SCAN = 9  # If, Loop and Scan have kept their meaning since
# Operators that only ONNX Runtime still knows, and the opset from which it doesn't.
_WITHDRAWN = {"MeanVarianceNormalization": 9} | dict.fromkeys(
    ("Affine", "Crop", "DynamicSlice", "GRUUnit", "GivenTensorFill", "ImageScaler", "ParametricSoftplus", "ScaledTanh"),
    10,
)


def raise_opset(model: Model, opset: int) -> Model:
    """Return a prepared model of at least this opset."""
    if opset_of(model.proto) >= opset:
        return model
    model = convert_opset(model, opset, f"which the quantized layers need; export it again at opset {opset} or later")
    define_ops(model.proto)
    return model


def raise_opset_with_ranks(model: Model, opset: int) -> Model:
    """Raise the opset after stating the rank of each Softmax, which ONNX's converter otherwise wraps in Reshapes."""
    if opset_of(model.proto) >= opset:
        return model
    types = value_types(model)
    shapes, model = Shapes(model, types), model.copy()
    for graph in all_graphs(model.proto.graph):
        made = {name for node in graph.node for name in node.output} - {value.name for value in graph.output}
        scores = [node.input[0] for node in graph.node if is_op(node, "Softmax") and node.input[0] in made]
        ranked = {
            name: helper.make_tensor_value_info(name, types[name].tensor_type.elem_type, [None] * axes)
            for name in scores
            if name in types and rank(types[name]) is None and (axes := shapes.rank(name))
        }
        assign(graph.value_info, [*(value for value in graph.value_info if value.name not in ranked), *ranked.values()])
    return raise_opset(model, opset)


def convert_opset(model: Model, opset: int, purpose: str) -> Model:
    """Convert a model to a higher or a lower opset. `purpose` ends the message if that fails."""
    model = inline_all(model)  # the converter doesn't look inside functions
    proto, current = model.proto, opset_of(model.proto)
    failure = f"{model.name}: can't convert opset {current} to {opset}, {purpose}."
    if current < _STABLE_SCAN and any(is_op(node, "Scan") for node in all_nodes(proto.graph)):
        raise MixQError(f"{failure} Scan had another form before opset {_STABLE_SCAN}.")
    for node in all_nodes(proto.graph):
        if is_op(node, *_WITHDRAWN) and not is_standard(node, current) and opset >= _WITHDRAWN[node.op_type]:
            raise MixQError(
                f"{failure} The experimental {node.op_type} ended with opset {_WITHDRAWN[node.op_type] - 1}."
            )
    try:
        converted = version_converter.convert_version(_flattened(model), opset).graph
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise MixQError(f"{failure} {error}") from error
    nodes = iter(converted.node)
    scopes = [(graph, list(_next_scope(nodes))) for graph in all_graphs(proto.graph)]
    for graph, scope in reversed(scopes):  # inner graphs first, as replacing a graph's nodes copies them
        _take_nodes(graph, scope)
    proto.graph.initializer.extend(converted.initializer)
    for entry in proto.opset_import:
        if entry.domain in ("", "ai.onnx"):
            entry.version = opset
    proto.ir_version = max(proto.ir_version, helper.find_min_ir_version_for([helper.make_opsetid("", opset)]))
    make_unique(proto.graph)
    return model


def _flattened(model: Model) -> ModelProto:
    """Each scope is a Begin that gives its inputs and initializers, its nodes, and an End that takes its outputs."""
    flat, types = GraphProto(name="flat"), value_types(model)
    for graph in all_graphs(model.proto.graph):
        given = dict.fromkeys([*(value.name for value in graph.input), *stored_names(graph)])
        flat.node.add(op_type="Begin", domain=_STAND_IN, input=[""], output=given)
        for node in graph.node:
            if any(subgraphs(node)) or not is_standard(node, opset_of(model.proto)):
                flat.node.add(op_type="Unchanged", domain=_STAND_IN, input=node.input, output=node.output)
            else:
                flat.node.append(node)
        flat.node.add(op_type="End", domain=_STAND_IN, input=[value.name for value in graph.output])
        flat.value_info.extend(helper.make_value_info(name, types[name]) for name in defined(graph) if name in types)
    opsets = [*model.proto.opset_import, helper.make_opsetid(_STAND_IN, 1)]
    return ModelProto(ir_version=model.proto.ir_version, opset_import=opsets, graph=flat)


def _next_scope(nodes: Iterator[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        if (node.domain, node.op_type) == (_STAND_IN, "End"):
            return


def _take_nodes(graph: GraphProto, scope: Sequence[NodeProto]) -> None:
    """An operator that the converter replaces, such as Scatter, gets a new name for its output."""
    originals = {tuple(node.output): node for node in graph.node}
    nodes = []
    for node in scope:
        original = originals.get(tuple(node.output))
        if node.domain != _STAND_IN:
            assign(node.metadata_props, original.metadata_props if original else [])
            nodes.append(node)
        elif original:
            original.input[:] = node.input
            nodes.append(original)
    pairs = {value.name: name for value, name in zip(graph.output, scope[-1].input, strict=True)}
    nodes += [helper.make_node("Identity", [name], [output]) for output, name in pairs.items() if name != output]
    assign(graph.node, nodes)
