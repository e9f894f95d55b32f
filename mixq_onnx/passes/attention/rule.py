"""The base of the rules that put another node in the place of one of attention."""

from functools import cached_property

from mixq_onnx.passes.attention.expression_writer import ExpressionWriter
from mixq_onnx.passes.attention.projections import Projections
from mixq_onnx.passes.rule import Checked, NodeRule


class AttentionRule(NodeRule[Checked]):
    """Its places share one writer and one view of the projections, so what they have in common is made once."""

    @cached_property
    def _projections(self) -> Projections:
        return Projections(self.editor)

    @cached_property
    def _writer(self) -> ExpressionWriter:
        return ExpressionWriter(self.editor)
