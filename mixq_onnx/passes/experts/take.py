"""This pass puts the neutral node of graph/experts.py in the place of each mixture of experts."""

from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from onnx import NodeProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.experts import FLOAT_EXPERTS
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.opset import raise_opset
from mixq_onnx.graph.walk import all_nodes, import_domain, initializers, is_op, opset_of
from mixq_onnx.ops import DOMAIN, Experts
from mixq_onnx.passes.base import Match, Outcome, run_passes
from mixq_onnx.passes.experts.found import Found, store_side
from mixq_onnx.passes.experts.gathered import Gathered
from mixq_onnx.passes.experts.moe_op import is_moe_op, is_swapped_on_cuda, read_moe_op
from mixq_onnx.passes.rule import NodeRule, key_of
from mixq_onnx.support.wording import first_of

_SWAPPED = (
    "The gates of {} are read from fc1, or its first half, as the MoE op defines. ONNX Runtime 1.32's CUDA kernel "
    "takes them from the other half, so on a GPU the source may give other answers than its quantized form."
)


def take_experts(model: Model, only: Container[str] | None = None) -> Outcome[Match]:
    """Give the neutral form to the mixtures of a prepared model, or `only` to those with these keys."""
    if not _may_have_experts(model):
        return Outcome(model)
    if opset_of(model.proto) < Experts.min_opset and not any(_TakeExperts(Editor(model), only).find()):
        return Outcome(model)  # Converting it could fail, and would be for nothing.
    taken = run_passes(model, raise_opset(model, Experts.min_opset), [partial(_TakeExperts, only=only)])
    swapped = [key_of(node) for node in all_nodes(model.proto.graph) if is_moe_op(node) and is_swapped_on_cuda(node)]
    return taken._replace(notes=(_SWAPPED.format(first_of(swapped)),)) if swapped else taken


def _may_have_experts(model: Model) -> bool:
    """Return whether it has an MoE op, or gathers from a stack of matrices. Most models need no closer look."""
    stacks = {name for name, tensor in initializers(model.proto.graph).items() if len(tensor.dims) == 3}
    for node in all_nodes(model.proto.graph):
        if is_moe_op(node) or (is_op(node, "Gather", "GatherND") and node.input[0] in stacks):
            return True
        is_literal = is_op(node, "Constant") and node.attribute and len(node.attribute[0].t.dims) == 3
        if is_literal or (is_op(node, "Cast", "Transpose", "Identity") and node.input[0] in stacks):
            stacks.add(node.output[0])
    return False


@dataclass
class _TakeExperts(NodeRule[Found]):
    """A mixture's key is that of its MoE op, or else of its second product."""

    only: Container[str] | None

    kind = "mixture of experts"
    checks_all_first = True

    def find(self) -> Iterator[NodeProto]:
        places = (*filter(is_moe_op, self.editor.nodes()), *self._gathered.second_products())
        return (node for node in places if self.only is None or key_of(node) in self.only)

    def check(self, node: NodeProto) -> Found:
        found = read_moe_op(self.editor, node) if is_moe_op(node) else self._gathered.read(node)
        found.check()
        return found

    def replace(self, node: NodeProto, mixture: Found) -> str:
        editor, b = self.editor, self.editor.builder(key_of(node))
        (up, up_bias), (down, down_bias) = store_side(editor, mixture.up), store_side(editor, mixture.down)
        options: dict[str, Any] = {"activation": mixture.activation.name, "top_k": mixture.top_k, **mixture.options}
        inputs = *mixture.inputs(b), up, down, up_bias, down_bias
        neutral = b.node(FLOAT_EXPERTS, *inputs, name=key_of(node), domain=DOMAIN, **options)
        neutral.metadata_props.extend(node.metadata_props)  # Filters match the names of PyTorch's modules.
        b.rename({mixture.output(b, neutral.output[0]): mixture.place.output[0]})
        editor.replace(mixture.place, b.nodes)
        import_domain(editor.model.proto, DOMAIN)
        return FLOAT_EXPERTS

    @cached_property
    def _gathered(self) -> Gathered:
        return Gathered(self.editor)
