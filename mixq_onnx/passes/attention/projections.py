"""This module gets Q, K and V side by side, as one projection writes them."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from onnx import NodeProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.graph.walk import attributes, is_op
from mixq_onnx.passes.attention.expressions import Expression, Number, step
from mixq_onnx.passes.attention.values import type_of
from mixq_onnx.passes.linear.merged_layers import concatenated, parts_of, record_parts, sliced


class Projections:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._layers = {layer.node.output[0]: layer for layer in editor.layers()}
        self._reordered: dict[tuple[object, ...], str] = {}

    def packed(self, names: Sequence[str]) -> Expression:
        """Return Q, K and V as one value. That takes a copy only where their layers can't be merged."""
        if len(names) == 1:
            return names[0]
        return self.before_split(names) or self._merged_in_float(names) or step("Concat", *names, axis=-1)

    def before_split(self, names: Sequence[str]) -> str | None:
        """Return the value of which Q, K and V are the parts, if there is one."""
        editor, split = self._editor, self._editor.flow.producer.get(names[0])
        if not split or not is_op(split, "Split") or sorted(split.output) != sorted(names):
            return None
        whole, order = split.input[0], [list(split.output).index(name) for name in names]
        if not editor.shapes.is_last_axis(attributes(split).get("axis", 0), whole):
            return None
        if order != sorted(order):
            layer, widths = self._layers.get(whole), list(map(editor.shapes.width, split.output))
            if not layer or not editor.flow.only_reader(whole) or [part.n for part in parts_of(layer)] != widths:
                return None
            self._reorder(layer, split, order)
        return whole

    def _reorder(self, layer: QuantizedNode, split: NodeProto, order: list[int]) -> None:
        """Put a merged node's layers in the order Q, K, V, since some models project K first."""
        editor, parts, weights = self._editor, parts_of(layer), self._editor.model.weights
        bounds = [0, *accumulate(part.n for part in parts)]
        for role, tensor in layer.tensors.items():
            if role not in layer.op.per_channel:
                continue
            if (key := (tensor.name, *order)) not in self._reordered:
                pieces = [sliced(weights, "", tensor, bounds[index], bounds[index + 1]) for index in order]
                self._reordered[key] = editor.add_tensor(concatenated(weights, editor.names.fresh(tensor.name), pieces))
            layer.node.input[layer.op.inputs.index(role)] = self._reordered[key]
        record_parts(layer.node, [parts[index] for index in order])
        split.input[1] = editor.store(split.input[1], np.array([parts[index].n for index in order], np.int64))
        split.output[:] = [split.output[index] for index in order]

    def _merged_in_float(self, names: Sequence[str]) -> Expression | None:
        """Return one float layer that does the work of three. Runtimes fold its Concats when they load the model."""
        layers = [layer for name in names if (layer := self._float_layer(name))]
        if len(layers) < len(names) or len({product.input[0] for product, _ in layers}) > 1:
            return None
        weight = step("Concat", *(product.input[1] for product, _ in layers), axis=1)
        merged = step("MatMul", layers[0][0].input[0], weight)
        if not any(bias for _, bias in layers):
            return merged
        zero = Number(0, type_of(self._editor, names[0]))
        widths = [int(self._editor.shapes[name].dims[-1]) for name in names]
        biases = [bias or step("Expand", zero, (width,)) for (_, bias), width in zip(layers, widths, strict=True)]
        return step("Add", merged, step("Concat", *biases, axis=0))

    def _float_layer(self, name: str) -> tuple[NodeProto, str | None] | None:
        """Return the MatMul and the bias behind a value."""
        editor, bias = self._editor, None
        node = editor.flow.producer.get(name)
        if node and is_op(node, "Add"):
            bias, product = sorted(node.input, key=lambda operand: operand not in editor.constants)
            if bias not in editor.constants or editor.constants.describe(bias)[0] != editor.shapes[name].dims[-1:]:
                return None
            node = None if editor.is_needed(product, [node]) else editor.flow.producer.get(product)
        if node and is_op(node, "MatMul") and node.input[1] in editor.constants:
            shape, _ = editor.constants.describe(node.input[1])
            return (node, bias) if shape[1:] == editor.shapes[name].dims[-1:] else None
        return None
