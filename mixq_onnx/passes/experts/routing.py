"""This pass gives one kernel to the Softmax or Sigmoid, the TopK and the normalizing that choose a token's experts."""

from typing import NamedTuple

from onnx import NodeProto

from mixq_onnx.graph.experts import Mixture, quantized_mixtures
from mixq_onnx.graph.model import FLOATS, dtype_of
from mixq_onnx.graph.walk import attributes, is_op
from mixq_onnx.ops.route import MOST_CHOSEN, MOST_EXPERTS, Route
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.experts.curves import forms_of
from mixq_onnx.passes.rule import Rule

_OTHER = "it is not the TopK of a Softmax or Sigmoid, or a Softmax of the TopK"


class _Router(NamedTuple):
    op: Route
    logits: str


class TakeRouting(Rule[Mixture, _Router]):
    kind = "router"
    checks_all_first = True

    def find(self) -> list[Mixture]:
        producers, mixtures = self.editor.flow.producer, quantized_mixtures(self.editor.model)
        return [each for each in mixtures if (x := producers.get(each.node.input[1])) and not Route.named(x.op_type)]

    def keys(self, mixture: Mixture) -> list[str]:
        return [mixture.key]

    def check(self, mixture: Mixture) -> _Router:
        editor, node, top_k = self.editor, mixture.node, attributes(mixture.node)["top_k"]
        ids, shares = (forms_of(editor, name)[-1] for name in node.input[1:3])
        top = self._over_rows(ids, node, "TopK")
        if not top or editor.shapes.width(ids) != top_k or not attributes(top).get("largest", 1):
            raise Declined(_OTHER)
        chosen, scores = top.output[0], self._uncast(top.input[0])
        scoring = self._over_rows(scores, node, "Softmax", "Sigmoid")
        if (softmax := self._over_rows(shares, node, "Softmax")) and self._uncast(softmax.input[0]) == chosen:
            router = _Router(Route("Softmax", normalized=True), scores)
        elif scoring and (shares == chosen or self._normalizes(shares, chosen, node)):
            op = Route("Softmax" if is_op(scoring, "Softmax") else "Sigmoid", normalized=shares != chosen)
            router = _Router(op, self._uncast(scoring.input[0]))
        else:
            raise Declined(_OTHER)
        if editor.shapes.width(router.logits) != mixture.count or editor.element_type(router.logits) not in FLOATS:
            raise Declined("the graph doesn't prove that it has a float logit for each expert")
        if editor.shapes.rank(node.input[0]) != 2 or mixture.count > MOST_EXPERTS or top_k > MOST_CHOSEN:
            raise Declined(
                f"it doesn't choose up to {MOST_CHOSEN} of up to {MOST_EXPERTS:,} experts for rows of tokens"
            )
        return router

    def replace(self, mixture: Mixture, router: _Router) -> str:
        editor, node, b = self.editor, mixture.node, self.editor.builder(mixture.key)
        sizes = {"experts": mixture.count, "top_k": attributes(node)["top_k"]}
        options = router.op.attributes(sizes, dtype_of(element_type := editor.element_type(router.logits)))
        shares, ids = b.several(2, router.op.name, router.logits, **options)
        shares = shares if element_type == mixture.element_type else b("Cast", shares, to=mixture.element_type)
        node.input[1], node.input[2] = ids, shares
        editor.replace(node, [*b.nodes, node])
        return router.op.name

    def _over_rows(self, name: str, beside: NodeProto, *op_types: str) -> NodeProto | None:
        """Return a matrix's producer, if that is one of these ops and works on each row."""
        node = self.editor.made_by(name, beside, *op_types)
        return node if node and self.editor.shapes.rank(name) == 2 and attributes(node).get("axis", 1) % 2 else None

    def _normalizes(self, shares: str, chosen: str, beside: NodeProto) -> bool:
        divide = self._over_rows(shares, beside, "Div")
        total = divide and self._over_rows(self._uncast(divide.input[1]), beside, "ReduceSum")
        if not (divide and total and self.editor.shapes.reduces_last_axis(total)):
            return False
        return self._uncast(divide.input[0]) == self._uncast(total.input[0]) == chosen

    def _uncast(self, name: str) -> str:
        """Return the earliest form of a value that has its shape."""
        return [form for form in forms_of(self.editor, name) if self.editor.shapes.same(form, name)][-1]
