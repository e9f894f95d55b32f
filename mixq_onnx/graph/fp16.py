"""Converting an fp32 model to fp16 with ONNX Runtime's converter, keeping fp32 where fp16 is known to fail."""

from onnx import GraphProto, NodeProto, TensorProto, TypeProto

from mixq_onnx.graph.constants import Constants
from mixq_onnx.graph.flow import Flow
from mixq_onnx.graph.model import Model, is_lazy
from mixq_onnx.graph.prepare import inline_all, is_mixq
from mixq_onnx.graph.surgery import operate
from mixq_onnx.graph.types import inferred, value_types
from mixq_onnx.graph.walk import all_graphs, all_nodes, assign, attributes, defined, is_op, sort_nodes, subgraphs

_NORM_TAIL = ("ReduceMean", "ReduceSum", "Add", "Sqrt", "Reciprocal", "Pow", "Div", "Mul", "Max", "Clip", "Cast")


def to_fp16(model: Model) -> Model:
    """A prepared model in fp16. Its inputs and outputs keep their types, so that it takes the same feeds."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = inline_all(model)  # the converter doesn't look inside functions
    proto = inferred(model)
    precise = _needing_fp32(model)
    # The converter knows nodes by name, and real names may be missing.
    names, blocked = {}, []
    for index, node in enumerate(all_nodes(proto.graph)):
        names[f"#{index}"], node.name = node.name, f"#{index}"
        if not precise.isdisjoint(node.output):
            blocked.append(node.name)
    ends = [value.name for value in (*model.inputs, *proto.graph.output)]
    convert_float_to_float16(proto, keep_io_types=ends, disable_shape_infer=True, node_block_list=blocked)
    _settle_casts(proto.graph, [node for node in proto.graph.node if node.name not in names])
    for node in all_nodes(proto.graph):
        node.name = names.get(node.name, node.name)

    graph = model.proto.graph
    converted = {value.name: value.type.tensor_type.elem_type for value in proto.graph.input}
    converted |= {tensor.name: tensor.data_type for tensor in proto.graph.initializer}
    lazy = list(filter(is_lazy, graph.initializer))
    for tensor in lazy:
        tensor.data_type = converted[tensor.name]
    assign(graph.initializer, [*lazy, *proto.graph.initializer])
    assign(graph.node, proto.graph.node)
    fed = {value.name for value in model.inputs}
    for value in graph.input:
        if value.name not in fed and value.name in converted:
            value.type.tensor_type.elem_type = converted[value.name]
    for scope in all_graphs(graph):
        del scope.value_info[:]
    sort_nodes(graph)
    operate(graph, {})
    return model


def _needing_fp32(model: Model) -> set[str]:
    """The outputs of the nodes to leave in fp32."""
    flow, types = Flow(model.proto.graph), value_types(model)
    constants = Constants(model, types)
    lazy = {tensor.name for tensor in model.proto.graph.initializer if is_lazy(tensor)}
    precise: set[str] = set()
    for node in all_nodes(model.proto.graph):
        squares = is_op(node, "Pow") or (is_op(node, "Mul") and len(set(node.input)) == 1)
        if squares and any(is_op(reader, "ReduceMean", "ReduceSum") for reader in flow.readers[node.output[0]]):
            precise |= _norm(node, flow, constants)
        elif is_op(node, "Sin", "Cos"):
            precise |= _angles(node, flow, types, lazy)
        elif is_mixq(node.op_type) or (is_op(node, "Constant") and node.attribute[0].name.startswith("value_float")):
            precise.update(node.output)  # the converter would round the scales, and misses these constants
    for node in all_nodes(model.proto.graph):  # an epsilon, for one, may be too small for fp16
        if is_op(node, "Constant") and all(precise.intersection(r.output) for r in flow.readers[node.output[0]]):
            precise.update(node.output)
    return precise


def _norm(square: NodeProto, flow: Flow, constants: Constants) -> set[str]:
    """A spelled-out LayerNorm or RMSNorm, from the square, which overflows at 256, to the division by its root."""
    found, pending = {square.output[0]}, [square.output[0]]
    for name in pending:
        for node in flow.readers[name]:
            if is_op(node, *_NORM_TAIL) and node.output[0] not in found:
                found.add(node.output[0])
                if all(other in found or other in constants for other in node.input if other):
                    pending.append(node.output[0])
    return found


def _angles(wave: NodeProto, flow: Flow, types: dict[str, TypeProto], lazy: set[str]) -> set[str]:
    """Rotary angles, back to the integer positions. At position 2,048 fp16 would be off by whole radians."""
    found, pending = {wave.output[0]}, [wave]
    for node in pending:
        for name in node.input:
            source = flow.producer.get(name)
            if (
                source
                and name not in found
                and name in types
                and types[name].tensor_type.elem_type == TensorProto.FLOAT
            ):
                if any(subgraphs(source)) or not lazy.isdisjoint(source.input):
                    return set()  # a learned activation, not a position
                found.add(name)
                pending.append(source)
    return found


def _settle_casts(top: GraphProto, casts: list[NodeProto]) -> None:
    """The converter appends its casts to the top graph, and passes through fp16 between two fp32 nodes."""
    narrowed = {node.output[0]: node.input[0] for node in casts if attributes(node)["to"] == TensorProto.FLOAT16}
    detours = {node.output[0]: narrowed[node.input[0]] for node in casts if node.input[0] in narrowed}
    for node in all_nodes(top):
        node.input[:] = [detours.get(name, name) for name in node.input]
    added = {node.output[0] for node in casts}
    assign(top.node, [node for node in top.node if added.isdisjoint(node.output)])
    for graph in all_graphs(top):
        here = set(defined(graph))
        for node in sorted(casts, key=lambda cast: cast.input[0] in added):
            if node.input[0] in here:
                graph.node.insert(0, node)  # sorting then leaves the other nodes in their order
                here.add(node.output[0])
