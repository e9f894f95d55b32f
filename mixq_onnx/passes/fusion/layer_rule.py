"""What the fusion rules share: trying patterns around each layer, and making its node one of the fused ops."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np
from onnx import NodeProto, helper

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import dtype_of
from mixq_onnx.graph.quantized import QuantizedNode, change_op
from mixq_onnx.graph.walk import is_op
from mixq_onnx.ops.fusion import UNFUSED, Fusion, fusions
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.patterns import ANYTHING, Captures, Pattern, View, value
from mixq_onnx.passes.rule import Checked, Rule

OUTPUT = value("output")
"""In a pattern after a layer, this is the layer's output."""
_FARTHEST = 4  # nodes from a layer to the end of a pattern after it


class Site(NamedTuple):
    """A site is a layer around which a rule's patterns fit."""

    layer: QuantizedNode
    view: View
    captures: Captures

    @property
    def dtype(self) -> np.dtype:
        """The layer's float type."""
        return dtype_of(self.layer.tensors["column_gain"].data_type)


class LayerRule(Rule[Site, Checked]):
    """This is a rule whose patterns lie before a layer, after it, or both."""

    before: ClassVar[Pattern] = ANYTHING
    """What computes the layer's input."""
    after: ClassVar[Pattern | None] = None
    """What is computed from `OUTPUT`, by nodes of which each is the only reader of the one before it."""
    through_casts: ClassVar[bool] = False
    """Whether the patterns look through casts that keep at least the layer's precision."""

    def has_room(self, layer: QuantizedNode) -> bool:
        """Return whether a layer's op leaves room for what the rule would add."""
        return True

    def find(self) -> Iterator[Site]:
        for layer in filter(self.has_room, self.editor.layers()):
            view = view_from(self.editor, layer) if self.through_casts else View(self.editor, layer.node, width=layer.k)
            captures = view.match(self.before, layer.node.input[0], {"output": layer.node.output[0]})
            if captures and self.after:
                captures = _match_after(replace(view, width=layer.n), self.after, captures)
            if captures:
                yield Site(layer, view, captures)

    def keys(self, site: Site) -> list[str]:
        return [site.layer.key]


def view_from(editor: Editor, layer: QuantizedNode) -> View:
    """Return the view of what leads up to a layer, through the casts that keep its precision."""
    return View(editor, layer.node, layer.tensors["column_gain"].data_type, layer.k)


def _match_after(view: View, pattern: Pattern, known: Captures) -> Captures | None:
    """Match at the farthest value after the layer at which the pattern fits."""
    values = [known["output"]]
    while len(values) <= _FARTHEST and (reader := view.editor.flow.only_reader(values[-1])):
        values.append(reader.output[0])
    return next(filter(None, (view.match(pattern, name, known) for name in reversed(values))), None)


def check_fusable(layer: QuantizedNode, fusion: Fusion) -> None:
    """Decline unless an op does this fusion, together with all that the layer does already."""
    if layer.op.dynamic:
        raise Declined("the layer finds outliers at run time, which no fused op does", "leave out --dynamic-outliers")
    if fusion not in fusions() or layer.op.fusion not in (UNFUSED, fusion.without_epilogue):
        raise Declined("no fused op does it together with what the layer has already taken in")


def is_residual(editor: Editor, add: NodeProto) -> bool:
    """Return whether a node adds two activations of one shape."""
    return is_op(add, "Add") and editor.shapes.same(*add.input) and not any(x in editor.constants for x in add.input)


def convert(editor: Editor, layer: QuantizedNode, fusion: Fusion, values: Mapping[str, str], **options: float) -> str:
    """Make the layer the fused op, and return its type. `values` names its new or changed inputs and outputs."""
    node, op = layer.node, replace(layer.op, fusion=fusion)
    names = {**dict(zip(layer.op.inputs, node.input, strict=True)), "y": node.output[0], **values}
    change_op(node, op)
    node.attribute.extend(helper.make_attribute(name, setting) for name, setting in options.items())
    editor.connect(node, [names[role] for role in op.inputs], [names[role] for role in op.outputs])
    return op.name
