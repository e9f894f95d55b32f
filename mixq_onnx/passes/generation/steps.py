"""The sizes and positions of one step of generating, as GroupQueryAttention takes them. All follow from the mask."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.ops import Op
from mixq_onnx.ops.cached_attention import GROUPED, OPERANDS
from mixq_onnx.ops.steps import LastPositions, SwitchedPositions
from mixq_onnx.passes.attention.expressions import Expression, Step, step
from mixq_onnx.passes.attention.rule import AttentionRule
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.normalize.grouped_query import has_grouped_query
from mixq_onnx.passes.patterns import View, node, value

_LAST_POSITIONS = OPERANDS[GROUPED].index("last_positions")
_COUNT = node("Cast", node("Sub", node("ReduceSum", value("mask"), 1), 1))


class Tokens(NamedTuple):
    """These are a decoder's two inputs that say which tokens it gets."""

    ids: ValueInfoProto
    mask: ValueInfoProto

    def last_positions(self, editor: Editor) -> Expression:
        """Return the value that an earlier pass has added for these, or else their expression."""
        added = (each.output[0] for each in editor.graph.node if LastPositions.named(each.op_type))
        return next(added, _own(LastPositions(), _as_int64(self.mask)))

    @property
    def total_length(self) -> Expression:
        length = step("Squeeze", step("Gather", step("Shape", self.mask.name), (1,)))
        return step("Cast", length, to=TensorProto.INT32)

    def switched_positions(self, editor: Editor, limit: int) -> Expression:
        return _own(SwitchedPositions(), _as_int64(self.ids), self.last_positions(editor), limit=limit)


def _own(op: Op, *inputs: Expression, **options: Any) -> Step:
    return step(op.name, *inputs, **op.attributes(options, np.dtype(np.float32)))


def _as_int64(given: ValueInfoProto) -> Expression:
    is_wide = given.type.tensor_type.elem_type == TensorProto.INT64
    return given.name if is_wide else step("Cast", given.name, to=TensorProto.INT64)


@dataclass
class CountTokens(AttentionRule[None]):
    """This gives one kernel to the nodes with which GenAI's builder counts each sequence's tokens."""

    tokens: Tokens

    kind = "attention"

    def find(self) -> Iterator[NodeProto]:
        return filter(has_grouped_query, self.editor.nodes())

    def check(self, found: NodeProto) -> None:
        counted = View(self.editor, found).match(_COUNT, found.input[_LAST_POSITIONS])
        if not counted or counted["mask"] != self.tokens.mask.name:
            raise Declined("its lengths are not the sums of the mask")

    def replace(self, found: NodeProto, checked: None) -> str:
        found.input[_LAST_POSITIONS] = self._writer.write(self.tokens.last_positions(self.editor), found)
        return found.op_type
