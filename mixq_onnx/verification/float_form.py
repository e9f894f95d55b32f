"""This module makes a cheap float form of a model, in which two graphs compare apart from any quantizing error.

A quantized layer gets its float weight back. In a large model every layer then reads only a few of its columns, and
every embedding keeps only its first rows. Two graphs that are equal for any weights stay equal in this form.
"""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from onnx import NodeProto, TensorProto

from mixq_onnx.graph.constants import Constant
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import FLOATS, Model, Weights, is_lazy
from mixq_onnx.graph.quantized import QuantizedNode, quantized_nodes
from mixq_onnx.graph.walk import attributes, is_op, opset_of, stored_names
from mixq_onnx.graph.widen import widen
from mixq_onnx.ops.attention import ATTENTION
from mixq_onnx.ops.builder import Builder
from mixq_onnx.passes.fusion.unfuse import unfuse
from mixq_onnx.passes.linear.find import find_layers
from mixq_onnx.passes.linear.layer import Layer

MOST_WEIGHTS = 1 << 22
"""In all layers together, or in one embedding, before they are thinned."""
_FEWEST_COLUMNS = 16
_TABLE_ROWS = 256
_MOD_OPSET = 10

_Store = Callable[[np.ndarray], str]


class FloatForms:
    """This thins a source and the models made of it in the same way. It reads each weight once."""

    def __init__(self, source: Model) -> None:
        self._source = source
        self._layers = _float_layers(source)
        channels = sum(layer.n for layer in self._layers) + sum(layer.n for layer in quantized_nodes(source))
        self._most_columns = max(MOST_WEIGHTS // max(channels, 1), _FEWEST_COLUMNS)
        self._read: dict[tuple[str, bool | None], np.ndarray] = {}

    def source(self, jitter: float = 0) -> Model:
        """Return the thin source. `jitter` moves each weight at random, by about that share of its value."""
        return self._thinned(self._source, {}, jitter)

    def result(self, model: Model, replaced: Mapping[str, Layer]) -> Model:
        """Return a thin model whose MixQ nodes took the places of these layers."""
        return self._thinned(model, replaced, 0)

    def watched(self, layer: Layer) -> Layer:
        """Return a layer whose weight is thinned when it is read for packing, which spares reading it again."""
        return replace(layer, weight=_Watched(**vars(layer.weight), notify=partial(self._weight, layer)))

    def _thinned(self, model: Model, replaced: Mapping[str, Layer], jitter: float) -> Model:
        plain = unfuse(model)
        layers = self._layers if plain is self._source else _float_layers(plain)
        editor, random = Editor(widen(plain, [TensorProto.FLOAT16, TensorProto.BFLOAT16])), np.random.default_rng(0)
        floats = {layer.product: layer for layer in layers}
        quantized = {layer.node.output[0]: layer for layer in quantized_nodes(plain)}
        tables = {tensor.name: tensor for tensor in plain.proto.graph.initializer if _is_large_table(tensor)}

        def store(array: np.ndarray) -> str:
            moved = (array * random.normal(1, jitter, array.shape) if jitter else array).astype(np.float32, copy=False)
            return editor.add_tensor(plain.weights.tensor(editor.names.fresh("thin"), moved, lambda data: data.view))

        for node in editor.nodes():
            b, output = editor.builder("thin"), next(iter(node.output), "")
            if output in floats:
                self._float_layer(b, store, node, floats[output])
            elif output in quantized:
                self._quantized_layer(b, store, quantized[output], replaced.get(quantized[output].key))
            elif is_op(node, "Gather") and node.input[0] in tables and not attributes(node).get("axis"):
                self._lookup(b, store, node, plain.weights, tables[node.input[0]])
            elif node.op_type in ATTENTION:
                node.op_type = replace(ATTENTION[node.op_type], int8=False).name
            editor.replace(node, b.nodes or [node])
        editor.remove_inputs({*stored_names(editor.graph)})  # or an unused weight would stay, as an input's default
        return editor.finish()

    def _columns(self, k: int) -> np.ndarray:
        return np.linspace(0, k - 1, min(k, self._most_columns)).round().astype(np.int64)

    def _weight(self, layer: Layer, whole: np.ndarray | None = None) -> np.ndarray:
        """Return [columns, N], scaled so that the layer's outputs stay about as large."""
        if (key := (layer.weight.name, layer.stored_transposed)) not in self._read:
            whole, columns = layer.weight.read() if whole is None else whole, self._columns(layer.k)
            by_column = whole.reshape(layer.k, -1) if layer.stored_transposed else whole.reshape(-1, layer.k).T
            self._read[key] = by_column[columns].astype(np.float32) * np.float32(np.sqrt(layer.k / len(columns)))
        return self._read[key]

    def _float_layer(self, b: Builder, store: _Store, node: NodeProto, layer: Layer) -> None:
        weight, place = self._weight(layer), 1 if node.input[1] == layer.weight.name else 0
        node.input[1 - place] = b("Gather", layer.input, self._columns(layer.k), axis=-2 if layer.input_perm else -1)
        node.input[place] = store(weight if layer.stored_transposed else weight.T)
        b.nodes.append(node)

    def _quantized_layer(self, b: Builder, store: _Store, layer: QuantizedNode, original: Layer | None) -> None:
        """Spell a MixQ node as a float layer. One that the source had already quantized gets a random weight."""
        columns = self._columns(layer.k)
        if original:
            weight, bias = self._weight(original) * np.float32(original.alpha), original.read_bias()
        else:
            random = np.random.default_rng(zlib.crc32(layer.key.encode()))
            weight, bias = random.normal(0, len(columns) ** -0.5, (len(columns), layer.n)), None
        y = b("MatMul", b("Gather", layer.node.input[0], columns, axis=-1), store(weight))
        if bias is not None:
            b("Add", y, bias)
        b.nodes[-1].output[0] = layer.node.output[0]

    def _lookup(self, b: Builder, store: _Store, node: NodeProto, weights: Weights, table: TensorProto) -> None:
        if opset_of(self._source.proto) < _MOD_OPSET:
            return
        if (table.name, None) not in self._read:
            self._read[table.name, None] = weights.array(table)[:_TABLE_ROWS].astype(np.float32)
        rows = b("Mod", b("Cast", node.input[1], to=TensorProto.INT64), np.array(_TABLE_ROWS, np.int64))
        node.input[:] = store(self._read[table.name, None]), rows
        b.nodes.append(node)


@dataclass(frozen=True, eq=False)
class _Watched(Constant):
    notify: Callable[[np.ndarray], object]

    def read(self) -> np.ndarray:
        array = super().read()
        self.notify(array)
        return array


def _float_layers(model: Model) -> list[Layer]:
    return [layer for layer in find_layers(model) if isinstance(layer, Layer)]


def _is_large_table(tensor: TensorProto) -> bool:
    is_tall = len(tensor.dims) == 2 and tensor.dims[0] > _TABLE_ROWS
    return tensor.data_type in FLOATS and is_tall and is_lazy(tensor) and tensor.dims[0] * tensor.dims[1] > MOST_WEIGHTS
