"""Reading values from inside a model."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper

from mixq_onnx.data import Feed
from mixq_onnx.data.inputs import Input
from mixq_onnx.execution.runner import on_cpu
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.graph.surgery import pruned
from mixq_onnx.graph.walk import Names, all_graphs, assign
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.quantization.calibration.taps import add_taps


class Rows:
    """A session that gives each layer's `input` as fp32 rows [M,K], also from inside If, Loop and Scan."""

    def __init__(self, model: Model, layers: Sequence[Layer]) -> None:
        model = model.copy()
        graph = model.proto.graph
        del graph.output[:]
        outputs = add_taps(graph, _cast_inputs(model, {layer.product: layer for layer in layers}))
        self._keys = {name: [layer.key for layer in group] for name, group in outputs.items()}
        self._runner = on_cpu(pruned(model))
        self._types = {value.name: Input.of(value).dtype for value in model.inputs}

    def run(self, feed: Feed) -> dict[str, np.ndarray]:
        """Return the rows by the layers' keys."""
        read = [value.name for value in self._runner.session.get_inputs()]
        values = self._runner.run({name: np.asarray(feed[name], self._types[name]) for name in read}, list(self._keys))
        return {key: values[name] for name, keys in self._keys.items() for key in keys}


def output_of(node: QuantizedNode, layer: Layer) -> Layer:
    """A stand-in for `layer` whose `input` is the output of the node that replaced it."""
    name = node.node.output[0]
    return replace(layer, product=name, input=name, input_perm=None, k=node.n)


def apart(model: Model, nodes: Sequence[QuantizedNode]) -> tuple[Model, dict[str, str]]:
    """A model of these nodes alone, each with a first input of its own, and the names of those inputs by key."""
    model = model.copy()
    graph = model.proto.graph
    names = Names.of(graph)
    inputs = {node.key: names.fresh("x") for node in nodes}
    del graph.input[:], graph.value_info[:]
    assign(graph.node, [node.node for node in nodes])
    for copy, node in zip(graph.node, nodes, strict=True):
        copy.input[0] = inputs[node.key]
        dtype = node.tensors["column_gain"].data_type
        graph.input.append(helper.make_tensor_value_info(inputs[node.key], dtype, [None, node.k]))
    return model, inputs


def _cast_inputs(model: Model, layers: Mapping[str, Layer]) -> dict[str, Layer]:
    """Taps take fp32, and the model must go on computing in its own type: each layer gets a Cast to stand for it."""
    names, casts = Names.of(model.proto.graph), {}
    for graph in list(all_graphs(model.proto.graph)):
        for node in list(graph.node):
            if layer := layers.get(next(iter(node.output), "")):
                wide = names.fresh("wide")
                graph.node.append(helper.make_node("Cast", [layer.input], [wide], to=TensorProto.FLOAT))
                casts[wide] = replace(layer, product=wide, input=wide)
    return casts
