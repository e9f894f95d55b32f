"""This module puts MixQ nodes in the place of layers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from onnx import helper

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.experts import float_mixtures
from mixq_onnx.graph.model import Model, byte_size, dtype_of
from mixq_onnx.ops import Linear, Packed
from mixq_onnx.ops.experts import SIDES
from mixq_onnx.ops.linear import layer_sizes
from mixq_onnx.ops.weights import DEFAULT_GROUP_SIZE
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.passes.linear.stacking import Stacker, replace_mixture
from mixq_onnx.support.scratch import Scratch


@dataclass(frozen=True)
class PackedLayer:
    layer: Layer
    op: Linear
    outliers: int
    packed: Packed


@dataclass(frozen=True)
class QuantizedLayer:
    """This describes a layer as the new model holds it."""

    key: str
    scheme: str
    n: int
    k: int
    outliers: int
    stored_bytes: int
    """0 for tensors that an earlier layer already stores."""
    shared: bool
    """Whether an earlier layer stores its weight."""


def replace_layers(model: Model, layers: Iterable[PackedLayer], scratch: Scratch) -> tuple[Model, list[QuantizedLayer]]:
    """Replace layers of a model whose opset is high enough. Each one's tensors go to `scratch` as it arrives."""
    editor, replaced, folded, stacker = Editor(model), [], set(), Stacker(scratch)
    for item in layers:
        layer, op, before = item.layer, item.op, len(editor.graph.initializer)
        if layer.expert:
            stacker.add(layer.expert, op, item.packed)
            size = sum(array.nbytes for array in item.packed.arrays.values())
            replaced.append(QuantizedLayer(layer.key, op.scheme, layer.n, layer.k, item.outliers, size, False))
            continue
        stored = [editor.store_weight(f"{layer.key}.{role}", x, scratch) for role, x in item.packed.arrays.items()]
        added = editor.graph.initializer[before:]
        size, shared = sum(map(byte_size, added)), all(tensor.name != stored[0] for tensor in added)
        replaced.append(QuantizedLayer(layer.key, op.scheme, layer.n, layer.k, item.outliers, size, shared))
        _replace_layer(editor, layer, op.name, stored, op.attributes(item.packed.options, item.packed.dtype))
        folded |= {tensor.name for constant in (layer.weight, layer.bias) if constant for tensor in constant.tensors}
    stacker.replace(editor)
    editor.remove_inputs(folded)  # A feed that overrode them would no longer reach the layer.
    return editor.finish(), replaced


def with_placeholders(model: Model, layers: Iterable[Layer], op: Linear) -> Model:
    """Return a model whose layers are MixQ nodes with zeros for weights, which is enough to try fusion on."""
    editor = Editor(model)
    names: dict[tuple[str, int, str], str] = {}
    for mixture in float_mixtures(editor.model):
        replace_mixture(editor, mixture, op, {}, dict.fromkeys(SIDES, 0), None)
    for layer in (each for each in layers if not each.expert):
        sizes = layer_sizes(layer.n, layer.k, 0, DEFAULT_GROUP_SIZE)
        types = op.input_types(helper.np_dtype_to_tensor_dtype(layer.dtype))
        for role in (role for role in op.stored if (layer.weight.name, layer.n, role) not in names):
            dims = op.tensors[role].shape_for(sizes)
            zeros = partial(np.zeros, dims, dtype_of(types[role]))
            tensor = model.weights.computed(editor.names.fresh(role), dims, types[role], zeros)
            names[layer.weight.name, layer.n, role] = editor.add_tensor(tensor)
        stored = [names[layer.weight.name, layer.n, role] for role in op.stored]
        _replace_layer(editor, layer, op.name, stored, op.attributes({}, layer.dtype))
    return editor.finish()


def _replace_layer(
    editor: Editor, layer: Layer, op_type: str, stored: Sequence[str], options: Mapping[str, Any]
) -> None:
    """Put a MixQ node with these initializers and attributes in the place of one layer and its bias."""
    b = editor.builder(layer.key)
    x = b("Transpose", layer.input, perm=layer.input_perm) if layer.input_perm else layer.input
    y = b(op_type, x, *stored, name=layer.key, **options)
    if layer.output_perm:
        y = b("Transpose", y, perm=layer.output_perm)
    if layer.addend:
        b("Add", y, layer.addend if layer.beta == 1 else b("Mul", layer.addend, np.array(layer.beta, layer.dtype)))
    b.nodes[-1].output[0] = layer.output
    editor.replace(editor.flow.producer[layer.product], b.nodes)
