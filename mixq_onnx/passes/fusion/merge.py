"""This pass makes the layers that read one input into one node, which quantizes it once, and a Split."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.quantized import QuantizedNode
from mixq_onnx.graph.walk import attributes, is_op
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.fusion.activations import AFTER_A_LEAD, GATED_ACTIVATION
from mixq_onnx.passes.fusion.layer_rule import view_from
from mixq_onnx.passes.fusion.unfuse import is_unfused
from mixq_onnx.passes.linear.merged_layers import Part, concatenated, record_parts
from mixq_onnx.passes.rule import Rule

MOST_LAYERS, MOST_WEIGHTS = 8, 2**28
"""In one node, whose output and weight must fit in memory. Every cross-attention reads the encoder's output."""

_SHARED = "merging it with the other readers of its input would store a shared weight twice"
_UNLIKE = "the other readers of its input have another scheme or other columns, or already fill a node"

_Group = list[QuantizedNode]


class _Candidate(NamedTuple):
    layers: _Group
    """Those to be merged, or one that is left alone though other layers read its input."""
    has_equals: bool = True
    """Whether others could be in one node with them, but for shared weights."""


@dataclass
class MergeLayers(Rule[_Candidate, None]):
    kind = "layer"
    _joined: dict[tuple[str, ...], str] = field(default_factory=dict)
    """The tensors that are concatenated already, by the names of their parts."""

    def find(self) -> Iterator[_Candidate]:
        layers = self.editor.layers()
        alike = list(_groups(self.editor, layers))
        groups = _without_copies(alike, layers)
        merged = {layer for group in groups for layer in group}
        readers = Counter(layer.node.input[0] for group in alike for layer in group)
        for group in alike:
            left = (layer for layer in group if layer not in merged and readers[layer.node.input[0]] > 1)
            yield from (_Candidate([layer], len(group) > 1) for layer in left)
        yield from map(_Candidate, groups)

    def keys(self, found: _Candidate) -> list[str]:
        return [layer.key for layer in found.layers]

    def check(self, found: _Candidate) -> None:
        if len(found.layers) == 1:
            raise Declined(_SHARED if found.has_equals else _UNLIKE)

    def replace(self, found: _Candidate, checked: None) -> str:
        _merge(self.editor, found.layers, self._joined)
        return found.layers[0].op.name


def _groups(editor: Editor, every: Sequence[QuantizedNode]) -> Iterator[_Group]:
    """A gate and its up projection come alone and in that order, so that the next layer takes their output whole.

    For the same reason, an MLP that runs beside attention stays apart from Q, K and V.
    """
    layers = {layer.node.output[0]: layer for layer in every if is_unfused(layer)}
    kinds = {output: _kind(editor, layer) for output, layer in layers.items()}
    for down in (layer for layer in every if not layer.op.dynamic):
        view = view_from(editor, down)
        if gated := view.match(GATED_ACTIVATION, down.node.input[0]):
            gate, up = view.origin(gated["x"]), view.origin(gated["up"])
            if gate != up and gate in kinds and kinds[gate] == kinds.get(up):
                yield [layers[gate], layers[up]]
                del kinds[gate], kinds[up]
        elif beside := view.match(AFTER_A_LEAD, down.node.input[0]):
            kinds.pop(view.origin(beside["x"]), None)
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
