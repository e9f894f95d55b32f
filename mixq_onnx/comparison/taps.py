"""Reading values from inside a model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import helper

from mixq_onnx.data import Feed
from mixq_onnx.data.inputs import Input
from mixq_onnx.execution.runner import on_cpu
from mixq_onnx.graph.constants import Constant
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.experts import Mixture
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.graph.walk import attributes
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.quantization.calibration.taps import add_taps


class Rows:
    """A session that gives each layer's `input` as fp32 rows [M,K], also from inside If, Loop and Scan."""

    def __init__(self, model: Model, layers: Sequence[Layer]) -> None:
        editor = Editor(model)
        del editor.graph.output[:]
        outputs = add_taps(editor, {layer.product: layer for layer in layers})
        self._keys = {name: [layer.key for layer in group] for name, group in outputs.items()}
        self._runner = on_cpu(editor.settle())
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


def choices_of(mixture: Mixture, model: Model) -> Layer:
    """A stand-in with a mixture's key, whose `input` is the ids of each token's experts."""
    node, stack = mixture.node, mixture.tensors["up_weight"]
    return Layer(
        key=mixture.key,
        op_type=node.op_type,
        product=node.output[0],
        output=node.output[0],
        aliases=(),
        input=node.input[1],
        n=mixture.count,
        k=attributes(node)["top_k"],
        dtype=np.dtype(np.float32),
        weight=Constant(stack.name, (stack,), (), model),
        stored_transposed=False,
    )


def apart(model: Model, nodes: Sequence[QuantizedNode]) -> tuple[Model, dict[str, str]]:
    """A model of these nodes alone, each with a first input of its own, and the names of those inputs by key."""
    editor = Editor(model)
    b, inputs = editor.builder("apart"), {node.key: editor.names.fresh("x") for node in nodes}
    del editor.graph.input[:], editor.graph.node[:], editor.graph.value_info[:]
    for node in nodes:
        x, old = inputs[node.key], node.node
        b(old.op_type, x, *old.input[1:], outputs=old.output, **attributes(old))
        editor.graph.input.append(helper.make_tensor_value_info(x, attributes(old)["dtype"], [None, node.k]))
    editor.graph.node.extend(b.nodes)
    return editor.model, inputs
