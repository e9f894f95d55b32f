"""The check that a layer can take in the nodes before it: same type, same shape, and nothing else needs them."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnx import NodeProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.fusion.layer_rule import Site
from mixq_onnx.passes.patterns import View

_LARGEST_REGION = 48  # nodes, casts included


@dataclass(frozen=True)
class Region:
    """A region is the nodes that compute a value for a layer from `x`, and whose other results nothing needs."""

    x: str
    nodes: tuple[NodeProto, ...]

    @property
    def inputs(self) -> list[str]:
        return [name for node in self.nodes for name in node.input]


def boundary(view: View, name: str) -> str | None:
    """Return the earliest form of a value that has the layer's type."""
    typed = [form for form in view.forms(name) if view.editor.element_type(form) == view.precision]
    return typed[-1] if typed else None


def region_from(site: Site, *operands: str, result: str = "", width: int = 0) -> Region:
    """Return the nodes from the operands to a result, or decline if the layer can't take them in.

    Unless they are given, the result and its width are those of the layer's input.
    """
    editor, result = site.view.editor, result or site.layer.node.input[0]
    ends = [end for operand in operands if (end := boundary(site.view, operand))]
    if len(ends) < len(operands):
        cure = "quantize an fp32 source with --dtype bf16, whose range needs no fp32"
        raise Declined(f"its input is not {site.dtype} as the layer's is, so fusing would round it", cure)
    widths = {editor.shapes.width(end) for end in ends}
    if not editor.shapes.same_rows(ends[0], result) or not widths <= {None, width or site.layer.k}:
        raise Declined("the graph doesn't prove that it keeps its input's shape")
    return Region(ends[0], nodes_between(editor, ends, [result]))


def nodes_between(editor: Editor, ends: Sequence[str], results: Sequence[str]) -> tuple[NodeProto, ...]:
    """Return the nodes that compute the results from the ends and constants, or decline if others need their values."""
    inner, nodes = list(results), []
    for name in inner:
        if len(inner) > _LARGEST_REGION or not (node := editor.flow.producer.get(name)):
            raise Declined(f"it reads more than its input and constants, or takes over {_LARGEST_REGION} nodes")
        nodes.append(node)
        read = dict.fromkeys(node.input[:1] if node.op_type in ("CastLike", "Expand") else filter(None, node.input))
        inner += [value for value in read if value not in (*inner, *ends) and value not in editor.constants]
    if any(editor.is_needed(name, nodes) for node in nodes for name in node.output if name and name not in results):
        raise Declined("other nodes need a value from inside it")
    return tuple(nodes)
