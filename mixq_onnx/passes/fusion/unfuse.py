"""Turning fused and merged nodes back into one plain node for each layer, for the tools that look at layers."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

from onnx import GraphProto, NodeProto, helper

from mixq_onnx.graph.constants import Constants
from mixq_onnx.graph.editor import splice
from mixq_onnx.graph.flow import Flow
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.quantized import QuantizedNode, quantized_nodes
from mixq_onnx.graph.surgery import operate
from mixq_onnx.graph.walk import Names, assign, attributes, is_op, opset_of
from mixq_onnx.ops import SCHEMES, rotated_if
from mixq_onnx.ops.body import Body
from mixq_onnx.ops.fused import fusion_of
from mixq_onnx.ops.prologues import PLAIN
from mixq_onnx.passes.linear.merged_layers import parts_of, sliced
from mixq_onnx.passes.linear.replace import define_ops


def unfuse(model: Model) -> Model:
    """Of a prepared model. Each layer's node has the layer's key as its name, and its neighbours are standard ops."""
    if all(layer.is_plain and len(parts_of(layer)) == 1 for layer in quantized_nodes(model)):
        return model
    model = model.copy()
    graph, names = model.proto.graph, Names.of(model.proto.graph)
    fused = [layer for layer in quantized_nodes(model) if not layer.is_plain]
    _replace(graph, {layer.node.output[0]: list(_with_neighbours(layer, names)) for layer in fused})
    _replace(graph, _separated(model, names))
    operate(graph, {})
    define_ops(model.proto)
    return model


def _replace(top: GraphProto, replacements: Mapping[str, Sequence[NodeProto]]) -> None:
    """Nodes are named by their first outputs."""
    splice(top, lambda node: replacements.get(next(iter(node.output), ""), [node]))


def _with_neighbours(layer: QuantizedNode, names: Names) -> Iterator[NodeProto]:
    fusion, op, old = fusion_of(layer.op), rotated_if(layer.op.rotated, SCHEMES[layer.scheme]), layer.node
    values = dict(zip((*layer.op.inputs, *layer.op.outputs), (*old.input, *old.output), strict=True))

    def named(role: str) -> str:
        return values.get(role) or values.setdefault(role, names.fresh(f"{layer.key}/{role}"))

    x = values["x"]
    if fusion.addend:
        yield helper.make_node("Add", [x, values["addend"]], [x := named("sum")])
    if fusion.prologue != PLAIN:
        b = Body(opset_of(layer.model.proto))
        result = b.narrow(fusion.prologue.body(b, b.fp32("x")))
        values |= {"x": x, result: (x := named("transformed"))}
        for node in b.function("", [], [], []).node:
            node.input[:], node.output[:] = map(named, node.input), map(named, node.output)
            given = [(a.name, attributes(old)[a.ref_attr_name]) for a in node.attribute if a.ref_attr_name]
            own = [attribute for attribute in node.attribute if not attribute.ref_attr_name]
            assign(node.attribute, [*own, *(helper.make_attribute(*pair) for pair in given)])
            yield node
    node = _like(old, [x, *(values[role] for role in op.stored)], named("product" if fusion.residual else "y"))
    node.op_type = op.name
    assign(node.attribute, [attribute for attribute in old.attribute if attribute.name not in fusion.prologue.options])
    yield node
    if fusion.residual:
        yield helper.make_node("Add", [values["product"], values["residual"]], [values["y"]])


def _separated(model: Model, names: Names) -> dict[str, list[NodeProto]]:
    """The Split after a merged node goes too. Where there is none, a Concat gives the merged output."""
    graph = model.proto.graph
    flow, constants = Flow(graph), Constants(model, {})
    slices: dict[tuple[str, int], str] = {}
    replacements: dict[str, list[NodeProto]] = {}
    for layer in quantized_nodes(model):
        if len(parts := parts_of(layer)) == 1:
            continue
        whole, widths = layer.node.output[0], [part.n for part in parts]
        nodes = replacements[whole] = []
        outputs = [names.fresh(f"{part.key}/output") for part in parts]
        if split := _split_into(widths, flow.only_reader(whole), constants):
            outputs, replacements[split.output[0]] = list(split.output), []
        for part, stop, output in zip(parts, accumulate(widths), outputs, strict=True):
            inputs = [layer.node.input[0]]
            for role, tensor in layer.tensors.items():
                if role in layer.op.per_channel and (tensor.name, stop) not in slices:
                    name = slices[tensor.name, stop] = names.fresh(f"{part.key}.{role}")
                    graph.initializer.append(sliced(model.weights, name, tensor, stop - part.n, stop))
                inputs.append(slices[tensor.name, stop] if role in layer.op.per_channel else tensor.name)
            nodes.append(_like(layer.node, inputs, output))
            nodes[-1].name = part.key
            del nodes[-1].metadata_props[:]
        if not split:
            nodes.append(helper.make_node("Concat", outputs, [whole], axis=-1))
    return replacements


def _split_into(widths: list[int], node: NodeProto | None, constants: Constants) -> NodeProto | None:
    if not node or not is_op(node, "Split") or attributes(node).get("axis") != -1 or node.input[-1] not in constants:
        return None
    return node if constants[node.input[-1]].read().tolist() == widths else None


def _like(node: NodeProto, inputs: Sequence[str], output: str) -> NodeProto:
    copy = NodeProto()
    copy.CopyFrom(node)
    copy.input[:], copy.output[:] = inputs, [output]
    return copy
