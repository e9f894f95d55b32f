"""This pass makes the layers that read one input into one node, which quantizes it once, and a Split."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.graph.walk import attributes, is_op
from mixq_onnx.passes.base import Match
from mixq_onnx.passes.fusion.activations import gated_activation
from mixq_onnx.passes.fusion.terms import Terms
from mixq_onnx.passes.linear.merged_layers import Part, concatenated, parts_of, record_parts

MOST_LAYERS, MOST_WEIGHTS = 8, 2**28
"""In one node, whose output and weight must fit in memory. Every cross-attention reads the encoder's output."""

_SHARED = "merging it with the other readers of its input would store a shared weight twice"
_UNLIKE = "the other readers of its input have another scheme or other columns, or already fill a node"

_Group = list[QuantizedNode]


def merge_layers(editor: Editor) -> Iterator[Match]:
    joined: dict[tuple[str, ...], str] = {}
    layers = editor.layers()
    alike = list(_groups(editor, layers))
    groups = _without_copies(alike, layers)
    merged = {layer for group in groups for layer in group}
    readers = Counter(layer.node.input[0] for group in alike for layer in group)
    for group in alike:
        reason = _SHARED if len(group) > 1 else _UNLIKE
        left = (layer for layer in group if layer not in merged and readers[layer.node.input[0]] > 1)
        yield from (Match(layer.key, None, reason, kind="layer") for layer in left)
    for group in groups:
        yield from (Match(layer.key, layer.op.name, kind="layer") for layer in group)
        _merge(editor, group, joined)


def _groups(editor: Editor, every: Sequence[QuantizedNode]) -> Iterator[_Group]:
    """A gate and its up projection come alone and in that order, so that the next layer takes their output whole."""
    layers = {layer.node.output[0]: layer for layer in every if layer.op.is_plain and len(parts_of(layer)) == 1}
    kinds = {output: _kind(editor, layer) for output, layer in layers.items()}
    for down in (layer for layer in every if not layer.op.dynamic):
        terms = Terms(editor, down)
        if gated := gated_activation(terms):
            gate, up = map(terms.origin, gated[1])
            if gate != up and gate in kinds and kinds[gate] == kinds.get(up):
                yield [layers[gate], layers[up]]
                del kinds[gate], kinds[up]
    alike = defaultdict(list)
    for output, kind in kinds.items():
        alike[kind].append(layers[output])
    for group in alike.values():
        yield from _within_limits(group)


def _within_limits(layers: _Group) -> Iterator[_Group]:
    group: _Group = []
    for layer in layers:
        if len(group) == MOST_LAYERS or sum(other.n for other in (*group, layer)) * layer.k > MOST_WEIGHTS:
            yield group
            group = []
        group.append(layer)
    yield group


def _kind(editor: Editor, layer: QuantizedNode) -> Hashable:
    common = [
        editor.model.weights.array(layer.tensors[role]).tobytes()
        for role in layer.op.stored
        if role not in layer.op.per_channel
    ]
    scope = editor.flow.scope[layer.node.output[0]]
    return scope, layer.node.input[0], layer.op.name, *layer.options.values(), *common


def _without_copies(groups: list[_Group], layers: Sequence[QuantizedNode]) -> list[_Group]:
    """A weight that several layers share is merged only if all of them merge it with the same others."""
    while True:
        groups = [group for group in groups if len(group) > 1]
        places = {layer: (_weights(group), index) for group in groups for index, layer in enumerate(group)}
        homes = defaultdict(set)
        for layer in layers:
            homes[layer.tensors["weight"].name].add(places.get(layer))
        kept = [[layer for layer in group if len(homes[layer.tensors["weight"].name]) == 1] for group in groups]
        if kept == groups:
            return groups
        groups = kept


def _weights(group: _Group) -> tuple[str, ...]:
    return tuple(layer.tensors["weight"].name for layer in group)


def _merge(editor: Editor, group: _Group, joined: dict[tuple[str, ...], str]) -> None:
    first, parts = group[0], [Part(layer.key, layer.n) for layer in group]
    node, key = first.node, editor.names.fresh("+".join(part.key for part in parts))
    weights, stored = editor.model.weights, []
    for role in first.op.stored:
        tensors = [layer.tensors[role] for layer in group]
        names = tuple(tensor.name for tensor in tensors)
        if role in first.op.per_channel and names not in joined:
            joined[names] = editor.add_tensor(concatenated(weights, editor.names.fresh(f"{key}.{role}"), tensors))
        stored.append(joined[names] if role in first.op.per_channel else names[0])
    outputs = [layer.node.output[0] for layer in group]
    whole = _concatenation_of(editor, outputs) or editor.names.fresh(f"{key}/output")
    editor.shapes[whole] = editor.shapes[outputs[0]].with_width(sum(part.n for part in parts))
    for layer in group[1:]:
        editor.connect(layer.node, layer.node.input[:], [editor.names.fresh("unused")])
    editor.connect(node, [node.input[0], *stored], [whole])
    node.name = key
    record_parts(node, parts)
    widths = editor.store(f"{key}.widths", np.array([part.n for part in parts], np.int64))
    editor.insert(node, [editor.builder(key).node("Split", whole, widths, outputs=outputs, axis=-1)])


def _concatenation_of(editor: Editor, outputs: list[str]) -> str | None:
    """Return a value of the model's own that packs the layers' outputs just as the merged node does."""
    node = editor.flow.only_reader(outputs[0])
    if node and is_op(node, "Concat") and list(node.input) == outputs:
        return node.output[0] if editor.shapes.is_last_axis(attributes(node)["axis"], outputs[0]) else None
    return None
