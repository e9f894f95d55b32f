"""This module stacks the packed layers of a mixture's experts, and puts one MixQ node in the mixture's place."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.experts import Mixture, float_mixtures
from mixq_onnx.graph.model import dtype_of
from mixq_onnx.graph.walk import attributes
from mixq_onnx.ops import Experts, Linear, Packed
from mixq_onnx.ops.experts import DOWN, SIDES
from mixq_onnx.ops.weights import DEFAULT_GROUP_SIZE
from mixq_onnx.passes.linear.layer import ExpertPlace
from mixq_onnx.support.scratch import Scratch

_Read = Callable[[str, int], np.ndarray]
"""It gives one expert's entry of the tensor with this role."""


class Stacker:
    """A stacker takes layers in any order. Each waits on disk, so that no mixture is ever whole in memory."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._entries: dict[str, dict[tuple[str, int], Callable[[], np.ndarray]]] = defaultdict(dict)
        self._outliers: dict[str, dict[str, int]] = defaultdict(lambda: dict.fromkeys(SIDES, 0))
        self._forms: dict[str, tuple[Linear, Mapping[str, float]]] = {}

    def add(self, place: ExpertPlace, op: Linear, packed: Packed) -> None:
        key, side = place.mixture, place.side
        assert self._forms.setdefault(key, (op, packed.options)) == (op, packed.options), "one node has one scheme"
        self._outliers[key][side] = max(self._outliers[key][side], len(packed.arrays["outlier_index"]))
        for role, array in packed.arrays.items():
            self._entries[key][f"{side}_{role}", place.number] = self._scratch.keep(array)

    def replace(self, editor: Editor) -> None:
        """Replace each mixture whose layers have been added."""
        for mixture in (each for each in float_mixtures(editor.model) if each.key in self._forms):
            read = partial(lambda entries, *place: entries[place](), self._entries[mixture.key])
            replace_mixture(editor, mixture, *self._forms[mixture.key], self._outliers[mixture.key], read)


def replace_mixture(
    editor: Editor,
    mixture: Mixture,
    layer: Linear,
    options: Mapping[str, float],
    outliers: Mapping[str, int],
    read: _Read | None,
) -> None:
    """An expert with fewer `outliers` than its side has gets zeros for the rest. Without `read`, all is zeros."""
    op, node = Experts(layer.scheme, mixture.prologue.name, rotated=layer.rotated), mixture.node
    sizes = op.sizes(mixture.count, *mixture.shape(DOWN), outliers, int(options.get("group_size", DEFAULT_GROUP_SIZE)))
    types, b = op.input_types(mixture.element_type), editor.builder(mixture.key)

    def entry(role: str, expert: int) -> np.ndarray:
        padded = np.zeros(op.tensors[role].shape_for(sizes)[1:], dtype_of(types[role]))
        if read:
            array = read(role, expert)
            padded[..., : array.shape[-1]] = array
        return padded

    def store(role: str) -> str:
        name, dims = editor.names.fresh(f"{mixture.key}.{role}"), op.tensors[role].shape_for(sizes)
        return editor.add_tensor(editor.model.weights.stacked(name, dims, types[role], partial(entry, role)))

    given = op.attributes({**attributes(node), **options}, dtype_of(mixture.element_type))
    b(op.name, *node.input[:3], *map(store, op.stored), name=mixture.key, outputs=node.output, **given)
    editor.replace(node, b.nodes)
