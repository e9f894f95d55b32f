"""These passes let all that follows a decoder's last attention run on each sequence's last token alone.

That is all that generating needs.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from onnx import NodeProto, TensorProto, helper

from mixq_onnx.graph.model import FLOATS, dtype_of
from mixq_onnx.graph.schemas import element_types
from mixq_onnx.graph.walk import drop
from mixq_onnx.ops.steps import LastToken
from mixq_onnx.passes.attention.expressions import Expression, step
from mixq_onnx.passes.attention.rule import AttentionRule
from mixq_onnx.passes.base import Declined
from mixq_onnx.passes.generation.steps import Tokens
from mixq_onnx.passes.padding.rowwise import RowWise
from mixq_onnx.passes.patterns import View, node, value
from mixq_onnx.passes.rule import NodeRule

LOGITS, LOGIT_ROWS = "logits", "logits_indices"
_LAST_ROW = node("Unsqueeze", node("Gather", value("x"), -1, axis=1), 1)

_Tail = list[tuple[NodeProto, list[str]]]
"""The nodes that treat each token alone and serve only the logits, each with its inputs that have tokens."""


class RestoreTokens(NodeRule[str]):
    """This undoes the builder's `prune_lm_head`, which takes the last row even where that is padding."""

    kind = "head"

    def find(self) -> Iterator[NodeProto]:
        return (each for each in self.editor.nodes("Unsqueeze") if self._source(each))

    def check(self, found: NodeProto) -> str:
        return self._source(found)

    def replace(self, found: NodeProto, source: str) -> str:
        graph, tokens = self.editor.graph, self.editor.types[source].tensor_type.shape.dim[1]
        self.editor.reroute(found.output[0], source)
        start = [each.output[0] for each in graph.node].index(found.output[0])
        drop(graph.value_info, {name for each in graph.node[start:] for name in each.output})
        next(each for each in graph.output if each.name == LOGITS).type.tensor_type.shape.dim[1].CopyFrom(tokens)
        return "Identity"

    def _source(self, found: NodeProto) -> str:
        captures = View(self.editor, found).match(_LAST_ROW, found.output[0])
        return captures["x"] if captures and self.editor.shapes.rank(captures["x"]) == 3 else ""


@dataclass
class KeepLastToken(AttentionRule[_Tail]):
    tokens: Tokens | None
    """A paged model has none. It gets an input that lists the rows."""

    kind = "head"

    def find(self) -> Iterator[NodeProto]:
        yield self.editor.flow.producer[LOGITS]

    def check(self, last: NodeProto) -> _Tail:
        editor, rank = self.editor, 3 if self.tokens else 2
        if editor.shapes.rank(LOGITS) != rank:
            raise Declined(f"its logits don't have {rank} axes")
        rows, types = RowWise(editor, LOGITS), element_types(editor.model, editor.types)
        tail, wanted, inside = _Tail(), {LOGITS}, set[str]()
        for each in reversed(editor.graph.node):
            if wanted.isdisjoint(each.output) or not (inputs := rows.token_inputs(each)):
                continue
            readers = {reader.output[0] for name in each.output for reader in editor.flow.readers[name]}
            is_shared = readers - inside or {*each.output} & editor.flow.graph_outputs - {LOGITS}
            if not is_shared and all(editor.shapes.rank(x) == rank and types.get(x) in FLOATS for x in inputs):
                tail.append((each, inputs))
                wanted.update(inputs)
                inside.add(each.output[0])
        if not tail:
            raise Declined(f"its last node, a {last.op_type}, doesn't treat each token alone")
        return tail

    def replace(self, last: NodeProto, tail: _Tail) -> str:
        editor, made = self.editor, {name for each, _ in tail for name in each.output}
        rows, types = RowWise(editor, LOGITS), element_types(editor.model, editor.types)
        for each, inputs in reversed(tail):
            picked = {x: self._writer.write(self._pick(x, types[x]), each) for x in inputs if x not in made}
            each.input[:] = [picked.get(name, name) for name in each.input]
            rows.adapt(each)
        drop(editor.graph.value_info, made)
        axes = next(each for each in editor.graph.output if each.name == LOGITS).type.tensor_type.shape.dim
        if self.tokens:
            axes[1].dim_value = 1
        else:
            axes[0].dim_param = "num_logits"
            editor.graph.input.append(helper.make_tensor_value_info(LOGIT_ROWS, TensorProto.INT32, ["num_logits"]))
        return last.op_type

    def _pick(self, name: str, element_type: int) -> Expression:
        if not self.tokens:
            return step("Gather", name, LOGIT_ROWS)
        op, last_positions = LastToken(), self.tokens.last_positions(self.editor)
        return step(op.name, name, last_positions, **op.attributes({}, dtype_of(element_type)))
