"""This module traces where each axis comes from, since two axes of one size, or of one name, need not be one axis."""

from collections import defaultdict
from collections.abc import Iterable

from onnx import NodeProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import FLOATS, Model
from mixq_onnx.graph.shapes.prover import Namesakes
from mixq_onnx.graph.shapes.sizes import Dim
from mixq_onnx.graph.walk import all_nodes, attributes, is_op, subgraphs
from mixq_onnx.ops import Attention
from mixq_onnx.passes.attention.axes import Place, carried, whole_axis

Root = tuple[str, int]
"""The value and the axis at which an axis first appears: an input, or the output of a node that doesn't carry it."""


class Origins:
    """This holds the roots of the axes of every value that depends on the contents of an input."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._roots: dict[str, dict[Place, frozenset[Root]]] = {}
        self._leaders: dict[Root, Root] = {}
        graph = editor.graph
        for name in (value.name for value in graph.input):
            if name not in editor.constants or editor.element_type(name) not in FLOATS:  # else it is a weight
                self._record(name, {})
        for node in all_nodes(graph):
            self._visit(node)
        self._join_parts()

    def places(self, name: str) -> dict[Place, frozenset[Root]]:
        """Return the roots at each place in a value."""
        return self._roots.get(name, {})

    def of_axis(self, name: str, axis: int) -> frozenset[Root]:
        """Return the roots of all that lies along one axis of a value."""
        axis %= len(self._editor.shapes[name].dims)
        return frozenset().union(*(roots for place, roots in self.places(name).items() if place.axis == axis))

    def family(self, root: Root) -> Root:
        """Return one root that stands for all those which the graph lines up with this one, position by position."""
        while root in self._leaders:
            root = self._leaders[root]
        return root

    def namesakes(self) -> Namesakes:
        """Return the dimension names that are shared by input axes which the graph never lines up."""
        families: dict[str, dict[Root, Root]] = defaultdict(dict)
        for value in self._editor.graph.input:
            for axis, dim in enumerate(value.type.tensor_type.shape.dim):
                if dim.dim_param and self._editor.flow.readers[value.name]:
                    families[dim.dim_param][value.name, axis] = self.family((value.name, axis))
        return {name: axes for name, axes in families.items() if len(set(axes.values())) > 1}

    def _visit(self, node: NodeProto) -> None:
        for value in (value for body in subgraphs(node) for value in body.input):
            self._record(value.name, {})
        varying = [(index, name) for index, name in enumerate(node.input) if name in self._roots]
        if is_op(node, "CastLike"):
            varying = [(index, name) for index, name in varying if not index]
        if is_op(node, "Shape", "Size") or not (varying or any(subgraphs(node))):
            return
        for output in filter(None, node.output):
            found: dict[Place, frozenset[Root]] = defaultdict(frozenset)
            for index, name in varying:
                for place, roots in self._roots[name].items():
                    if new := carried(self._editor, node, index, output, place):
                        self._join([*list(found[new])[:1], next(iter(roots))])
                        found[new] |= roots
            self._record(output, dict(found))
        self._join_mask_to_keys(node)

    def _record(self, name: str, found: dict[Place, frozenset[Root]]) -> None:
        """Store a value's places. An axis to which nothing was carried is a root."""
        taken = {place.axis for place in found}
        for axis in range(self._editor.shapes.rank(name) or 0):
            if axis not in taken and (place := whole_axis(self._editor, name, axis)):
                found[place] = frozenset([(name, axis)])
        self._roots[name] = found

    def _join_mask_to_keys(self, node: NodeProto) -> None:
        """Join the mask's last axis to the keys', which an attention op lines up where its output doesn't show it."""
        if is_op(node, "Attention") and any(node.input[3:4]) and not any(node.input[4:5]):
            keys, mask = node.input[1], node.input[3]
        elif (op := Attention.named(node.op_type)) and op.mask == "bias" and op.layout != "varlen":
            at = op.inputs.index("bias")
            keys, mask = node.input[at - 1], node.input[at]
        else:
            return
        if all((self._editor.shapes.rank(name) or 0) > 1 for name in (keys, mask)):
            self._join(self.of_axis(keys, -2) | self.of_axis(mask, -1))

    def _join_parts(self) -> None:
        """Where two Concats are lined up, so are their parts, if those have the same sizes.

        Flux joins its text and its picture in this way, and likewise their positions.
        """
        editor, seen = self._editor, dict[tuple[Root, tuple[Dim, ...]], list[Root]]()
        for concat in editor.nodes("Concat"):
            if not all(editor.shapes.rank(name) for name in (*concat.input, *concat.output)):
                continue
            axis = attributes(concat)["axis"] % len(editor.shapes[concat.output[0]].dims)
            sizes = tuple(editor.shapes[name].dims[axis] for name in concat.input)
            parts = [self.places(name).get(Place(axis, size)) for name, size in zip(concat.input, sizes, strict=True)]
            if len(roots := [min(part) for part in parts if part]) == len(parts):
                others = seen.setdefault((self.family((concat.output[0], axis)), sizes), roots)
                for pair in zip(roots, others, strict=True):
                    self._join(pair)

    def _join(self, roots: Iterable[Root]) -> None:
        if families := sorted({self.family(root) for root in roots}):
            self._leaders |= dict.fromkeys(families[1:], families[0])


def analyse(editor: Editor, model: Model) -> Origins:
    """Open a model, with shapes that take a shared name for a shared size only where the graph does."""
    editor.open(model)
    origins = Origins(editor)
    if namesakes := origins.namesakes():
        editor.open(model, namesakes)
        origins = Origins(editor)
    return origins
