"""This pass gives one kernel to the Softmax or Sigmoid, the TopK and the normalizing that choose a token's experts.

A constant factor on the shares, or on the mixture's result, goes into that kernel too. So do the correction and the
groups of experts that corrected.py reads.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from mixq_onnx.graph.experts import Mixture, quantized_mixtures
from mixq_onnx.graph.model import FLOATS, dtype_of
from mixq_onnx.graph.walk import RESHAPES, attributes, is_op, subgraphs
from mixq_onnx.ops.route import MOST_CHOSEN, MOST_EXPERTS, Route
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.experts.corrected import read_corrected
from mixq_onnx.passes.experts.curves import forms_of
from mixq_onnx.passes.rule import Rule

_OTHER = "it is not the TopK of a Softmax or Sigmoid, or a Softmax of the TopK"
_LARGEST_FACTOR = 64  # With it or its inverse, shares stay well inside the range of fp16.


class _Router(NamedTuple):
    op: Route
    logits: str
    stored: tuple[np.ndarray, ...] = ()
    options: Mapping[str, float] = {}
    after: NodeProto | None = None
    """A Mul of the mixture's result, whose constant is part of the factor."""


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
        if editor.shapes.width(ids) != top_k:
            raise Declined(_OTHER)
        factor, shares = self._unscaled(shares, node)
        if corrected := read_corrected(editor, node, ids, shares):
            router = _Router(corrected.op, self._uncast(corrected.logits), (corrected.correction,), corrected.options)
        else:
            router = self._read_plain(node, ids, shares)
        if editor.shapes.width(router.logits) != mixture.count or editor.element_type(router.logits) not in FLOATS:
            raise Declined("the graph doesn't prove that it has a float logit for each expert")
        if editor.shapes.rank(node.input[0]) != 2 or mixture.count > MOST_EXPERTS or top_k > MOST_CHOSEN:
            raise Declined(
                f"it doesn't choose up to {MOST_CHOSEN} of up to {MOST_EXPERTS:,} experts for rows of tokens"
            )
        last, after = self._factor_after(node)
        options = {**router.options, "experts": mixture.count, "top_k": top_k, "factor": factor * last}
        return router._replace(op=replace(router.op, scaled=factor * last != 1), options=options, after=after)

    def replace(self, mixture: Mixture, router: _Router) -> str:
        editor, node, b = self.editor, mixture.node, self.editor.builder(mixture.key)
        options = router.op.attributes(router.options, dtype_of(element_type := editor.element_type(router.logits)))
        stored = [editor.store(f"{mixture.key}.correction", array) for array in router.stored]
        shares, ids = b.several(2, router.op.name, router.logits, *stored, **options)
        shares = shares if element_type == mixture.element_type else b("Cast", shares, to=mixture.element_type)
        node.input[1], node.input[2] = ids, shares
        editor.replace(node, [*b.nodes, node])
        if router.after:
            scaled = next(name for name in router.after.input if name not in editor.constants)
            editor.reroute(router.after.output[0], scaled)
        return router.op.name

    def _read_plain(self, node: NodeProto, ids: str, shares: str) -> _Router:
        top = self._over_rows(ids, node, "TopK")
        if not top or not attributes(top).get("largest", 1):
            raise Declined(_OTHER)
        chosen, scores = top.output[0], self._uncast(top.input[0])
        scoring = self._over_rows(scores, node, "Softmax", "Sigmoid")
        if (softmax := self._over_rows(shares, node, "Softmax")) and self._uncast(softmax.input[0]) == chosen:
            return _Router(Route("Softmax", normalized=True), scores)
        if scoring and (shares == chosen or self._normalizes(shares, chosen, node)):
            op = Route("Softmax" if is_op(scoring, "Softmax") else "Sigmoid", normalized=shares != chosen)
            return _Router(op, self._uncast(scoring.input[0]))
        raise Declined(_OTHER)

    def _unscaled(self, name: str, beside: NodeProto) -> tuple[float, str]:
        """Return the constant factor of a value, and the earliest form of what it multiplies."""
        mul = self.editor.made_by(name, beside, "Mul")
        for scaled, constant in (mul.input, mul.input[::-1]) if mul else ():
            number = self.editor.fixed_value(constant, 1)
            fits = number is not None and 1 / _LARGEST_FACTOR <= abs(float(number.item())) <= _LARGEST_FACTOR
            if number is not None and fits and self.editor.shapes.same(scaled, name):
                return float(number.item()), forms_of(self.editor, scaled)[-1]
        return 1.0, name

    def _factor_after(self, mixture: NodeProto) -> tuple[float, NodeProto | None]:
        """Return the constant by which all of a mixture's result is multiplied, and the Mul that does so."""
        flow, name = self.editor.flow, mixture.output[0]
        while (reader := flow.only_reader(name)) and is_op(reader, *RESHAPES):
            name = reader.output[0]
        if not reader or reader.output[0] in flow.graph_outputs:
            return 1.0, None
        factor, scaled = self._unscaled(reader.output[0], mixture)
        is_rerouted = not any(any(subgraphs(node)) for node in flow.readers[reader.output[0]])
        return (factor, reader) if scaled == mixture.output[0] and is_rerouted else (1.0, None)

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
