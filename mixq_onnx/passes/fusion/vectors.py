"""This module finds the value that adaLN's vectors are cut from, so that an op can read them there."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnx import NodeProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.walk import RESHAPES, attributes
from mixq_onnx.ops.vectors import Vectors
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.fusion.layer_rule import Site
from mixq_onnx.passes.patterns import Pattern, View, value


class Place(NamedTuple):
    whole: str
    """A value with a row for each sequence, which may have several axes."""
    options: dict[str, int]
    """The attributes that say where in such a row the vectors lie."""

    def as_input(self, site: Site) -> str:
        """Return the value as a matrix."""
        editor = site.view.editor
        if editor.shapes.rank(self.whole) == 2:
            return self.whole
        b = editor.builder(site.layer.key)
        flat = b("Flatten", self.whole, axis=1)
        editor.insert(site.layer.node, b.nodes)
        return flat


def by_sequence(role: str) -> Pattern:
    """Match a value of the shape [B,1,width] that is no constant."""

    def fits(view: View, name: str) -> bool:
        shapes = view.editor.shapes
        return name not in view.editor.constants and shapes.rank(name) == 3 and shapes[name].dims[1:] == (1, view.width)

    return value(role).where(fits)


def earlier_forms(view: View, name: str) -> dict[str, int]:
    """Map a vector, and each value that it is cut or reshaped from in turn, to the column at which it starts there."""
    editor, start, found = view.editor, 0, dict[str, int]()
    while True:
        found |= dict.fromkeys(view.forms(name), start)
        name = view.origin(name)
        node = editor.made_by(name, view.beside, "Split", "Slice", "Gather", *RESHAPES)
        if not node or (offset := _offset(editor, node, name)) is None:
            return found
        name, start = node.input[0], start + offset


def place_of(site: Site, vectors: Vectors, forms: Sequence[Mapping[str, int]], length: int) -> Place:
    """Return the earliest value that holds all the vectors where an op can read them, given their `earlier_forms`."""
    editor = site.view.editor
    shared = [name for name in forms[0] if all(name in each for each in forms)]
    if not shared:
        raise Declined("its scale and shift are not parts of one value")
    fault = f"needs its {vectors.name} in {site.dtype}, so fusing would round that"
    for whole in reversed(shared):
        if editor.element_type(whole) == site.layer.tensors["column_gain"].data_type:
            options = {name: each[whole] for name, each in zip(vectors.starts, forms, strict=True)}
            options[vectors.width] = math.prod(map(int, editor.shapes[whole].dims[1:]))
            if not (fault := vectors.fault(options, length) or ""):
                return Place(whole, options)
    raise Declined(f"a fused op {fault}")


def _offset(editor: Editor, node: NodeProto, output: str) -> int | None:
    """Return where a row of a node's output starts in the same row of its input, if it lies there in one piece."""
    shapes, integers = editor.shapes, editor.shapes.integers
    dims = shapes[node.input[0]].dims if shapes.rank(node.input[0]) else ()
    row = [dim for dim in dims[1:] if isinstance(dim, int)]
    if not row or dims != (shapes[output].dims[0], *row):
        return None
    if node.op_type in RESHAPES:
        return 0
    axis, start = attributes(node).get("axis", 0), None
    if node.op_type == "Slice":
        axis, start, _ = integers.run_of(node) or (0, None, None)
    elif node.op_type == "Gather" and len(indices := integers.numbers(node.input[1]) or ()) == 1:
        start = indices[0]
    elif node.op_type == "Split":
        sizes = [shapes[name].dims[axis] for name in node.output[: list(node.output).index(output)]]
        start = sum(map(int, sizes)) if all(isinstance(size, int) for size in sizes) else None
    if not (axis := axis % len(dims)) or math.prod(row[: axis - 1]) != 1 or not isinstance(start, int):
        return None
    size = row[axis - 1]
    return start % size * math.prod(row[axis:]) if -size <= start < size else None
