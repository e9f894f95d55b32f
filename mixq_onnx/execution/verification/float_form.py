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

from mixq_onnx.data.inputs import is_float
from mixq_onnx.execution.verification.thin_experts import without_experts
from mixq_onnx.execution.verification.thin_tables import ThinTables
from mixq_onnx.graph.constants import Constant
from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.quantized import QuantizedNode, quantized_nodes
from mixq_onnx.graph.walk import attributes, stored_names
from mixq_onnx.graph.widen import widen
from mixq_onnx.ops import Attention
from mixq_onnx.ops.builder import MICROSOFT, Builder
from mixq_onnx.passes.fusion.unfuse import unfuse
from mixq_onnx.passes.linear.find import find_layers
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.passes.normalize.expand import EXPANDED
from mixq_onnx.support.parallel import Workers

MOST_WEIGHTS = 1 << 22
"""In all layers together, or in one embedding, before they are thinned."""
_FEWEST_COLUMNS = 16
_SPOILED = 100.0

_Store = Callable[[np.ndarray], str]


class FloatForms:
    """This thins a source and the models made of it in the same way. It reads each weight once."""

    def __init__(self, source: Model, expanded: Model) -> None:
        """`expanded` is the source with ONNX Runtime's ops spelled out, which shows the layers that are inside them."""
        is_expanded, source = expanded is not source, without_experts(source)
        self._source, self._tables = source, ThinTables(source, MOST_WEIGHTS)
        layers = _float_layers(without_experts(expanded) if is_expanded else source)
        self._layers = None if is_expanded else layers
        self._hidden = {layer.key.removesuffix(EXPANDED): layer for layer in layers if layer.key.endswith(EXPANDED)}
        channels = sum(layer.n for layer in layers) + sum(layer.n for layer in quantized_nodes(source))
        self._most_columns = max(MOST_WEIGHTS // max(channels, 1), _FEWEST_COLUMNS)
        self._read: dict[tuple[str, bool], np.ndarray] = {}
        self._made_up: dict[str, np.ndarray] = {}

    def source(self, jitter: float = 0) -> Model:
        """Return the thin source. `jitter` moves each weight at random, by about that share of its value."""
        return self._thinned(self._source, {}, jitter)

    def result(self, model: Model, replaced: Mapping[str, Layer]) -> Model:
        """Return a thin model whose MixQ nodes took the places of these layers."""
        return self._thinned(without_experts(model), replaced, 0)

    def watched(self, layer: Layer) -> Layer:
        """Return a layer whose weight is thinned when it is read for packing, which spares reading it again."""
        if layer.expert:
            return layer
        return replace(layer, weight=_Watched(**vars(layer.weight), notify=partial(self._weight, layer)))

    def drop_weights(self) -> None:
        """Free the thin weights. Any that is needed again is read again."""
        self._read.clear()

    def _thinned(self, model: Model, replaced: Mapping[str, Layer], jitter: float) -> Model:
        plain = unfuse(_with_uncounted_rows_spoiled(model))
        layers = self._layers if plain is self._source and self._layers is not None else _float_layers(plain)
        editor, random = Editor(widen(plain, [TensorProto.FLOAT16, TensorProto.BFLOAT16])), np.random.default_rng(0)
        floats = {layer.product: layer for layer in layers}
        list(Workers().map(self._weight, layers, lambda layer: layer.n * layer.k * layer.dtype.itemsize))  # in parallel
        quantized = {layer.node.output[0]: layer for layer in quantized_nodes(plain)}

        def store(array: np.ndarray) -> str:
            if is_float(array.dtype):
                wide = array.dtype if array.itemsize > 2 else np.float32
                array = (array * random.normal(1, jitter, array.shape) if jitter else array).astype(wide, copy=False)
            return editor.add_tensor(plain.weights.tensor(editor.names.fresh("thin"), array, lambda data: data.view))

        self._tables.thin(editor, plain, store)
        for node in editor.nodes():
            b, output = editor.builder("thin"), next(iter(node.output), "")
            if output in floats:
                self._float_layer(b, store, node, floats[output], -2 if floats[output].input_perm else -1)
            elif output in quantized:
                self._quantized_layer(b, store, quantized[output], replaced.get(quantized[output].key))
            elif node.domain == MICROSOFT and (layer := self._hidden.get(node.name or output)):
                self._float_layer(b, store, node, *_layer_inside(editor, node, layer))
            elif attention := Attention.named(node.op_type):
                node.op_type = replace(attention, int8=False).name
            if b.nodes:
                editor.replace(node, b.nodes)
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

    def _float_layer(self, b: Builder, store: _Store, node: NodeProto, layer: Layer, axis: int) -> None:
        """`axis` is that of the layer's input over which the product sums."""
        weight, place = self._weight(layer), 1 if node.input[1] == layer.weight.name else 0
        node.input[1 - place] = b("Gather", layer.input, self._columns(layer.k), axis=axis)
        node.input[place] = store(weight if layer.stored_transposed else weight.T)
        b.nodes.append(node)

    def _quantized_layer(self, b: Builder, store: _Store, layer: QuantizedNode, original: Layer | None) -> None:
        """Spell a MixQ node as a float layer. One that the source had already quantized gets a random weight."""
        columns = self._columns(layer.k)
        if original:
            weight, bias = self._weight(original) * np.float32(original.alpha), original.read_bias()
        else:
            weight, bias = self._random_weight(layer.key, len(columns), layer.n), None
        y = b("MatMul", b("Gather", layer.node.input[0], columns, axis=-1), store(weight))
        if bias is not None:
            b("Add", y, bias)
        b.nodes[-1].output[0] = layer.node.output[0]

    def _random_weight(self, key: str, k: int, n: int) -> np.ndarray:
        """Return uniform numbers that keep a layer's outputs as large as its inputs."""
        if key not in self._made_up:
            random = np.random.default_rng(zlib.crc32(key.encode()))
            self._made_up[key] = (random.random((k, n), np.float32) - np.float32(0.5)) * np.float32(np.sqrt(12 / k))
        return self._made_up[key]


@dataclass(frozen=True, eq=False)
class _Watched(Constant):
    notify: Callable[[np.ndarray], object]

    def read(self) -> np.ndarray:
        array = super().read()
        self.notify(array)
        return array


def _float_layers(model: Model) -> list[Layer]:
    return [layer for layer in find_layers(model) if isinstance(layer, Layer)]


def _layer_inside(editor: Editor, node: NodeProto, expanded: Layer) -> tuple[Layer, int]:
    """Return the layer in an Attention or a FusedMatMul as the node itself states it, and its input's summed axis."""
    options = attributes(node)
    first = (0 if options.get("transBatchA") else -2) if options.get("transA") else -1
    second = -1 if options.get("transB") else (0 if options.get("transBatchB") else -2)
    place = int(node.input[1] in editor.constants)
    weight_axis, input_axis = (second, first) if place else (first, second)
    x, weight = node.input[1 - place], editor.constants[node.input[place]]
    return replace(expanded, input=x, weight=weight, stored_transposed=weight_axis != -1), input_axis


def _with_uncounted_rows_spoiled(model: Model) -> Model:
    """Return a model in which the rows past a layer's count of tokens hold nonsense, as its kernels leave them."""
    if not any(layer.op.counted for layer in quantized_nodes(model)):
        return model
    editor = Editor(model)
    for node in (layer.node for layer in editor.layers() if layer.op.counted):
        b, output = editor.builder("counted"), node.output[0]
        node.output[0] = y = editor.names.fresh(output)
        rows = b("Unsqueeze", b("Range", 0, b("Gather", b("Shape", y), -2), 1), [1])
        nonsense = b("Cast", _SPOILED, to=attributes(node)["dtype"])
        b("Where", b("Less", rows, b("Cast", node.input[-1], to=TensorProto.INT64)), y, nonsense, outputs=[output])
        editor.insert(node, b.nodes)
    return editor.settle()
