"""This module finds the nodes that treat each token alone, and so can work on [T,width] as on [B,S,width]."""

import numpy as np
from onnx import NodeProto, helper

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.walk import RESHAPES, assign, attributes, is_op
from mixq_onnx.ops import op_of
from mixq_onnx.passes.attention.axes import POINTWISE

_NORMS = "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"
ALONG_A_ROW = dict.fromkeys((*_NORMS, "Softmax"), -1) | {"Split": 0, "Concat": 0}
"""The ops that treat each row alone if their axis is the last, each with its default axis."""


class RowWise:
    def __init__(self, editor: Editor, like: str) -> None:
        """`like` is a value of shape [B,S,width]."""
        self._editor, self._rows = editor, editor.shapes[like].dims[:-1]

    def is_flat(self, name: str) -> bool:
        return self._editor.shapes.rank(name) == 2

    def token_inputs(self, node: NodeProto) -> list[str]:
        """Return the inputs whose rows the node would take for tokens if its output's were. Empty if it mixes rows.

        Sizes only tell that the rows fit. That they are tokens follows from how the node is joined to a block.
        """
        shapes, inputs = self._editor.shapes, [name for name in node.input if name]
        if not inputs or not all(self._has_tokens(name) for name in node.output if name):
            return []
        if op := op_of(node.op_type):
            tokens = [name for role, name in zip(op.inputs, node.input, strict=True) if role in op.token_inputs]
        elif is_op(node, "MatMul", "Gemm"):
            fits = shapes.rank(inputs[1]) == 2 and all(map(self._is_shared, inputs[2:]))
            tokens = inputs[:1] if fits and not attributes(node).get("transA") and inputs[0] not in inputs[1:] else []
        elif is_op(node, *RESHAPES) or (is_op(node, "ReduceMean") and shapes.reduces_last_axis(node)):
            tokens = inputs[:1]
        elif is_op(node, *POINTWISE) or self._works_on_last_axis(node):
            tokens = [name for name in inputs if not self._is_shared(name)]
        else:
            return []
        return tokens if all(map(self._has_tokens, tokens)) else []

    def adapt(self, node: NodeProto) -> None:
        """Make a row-wise node independent of its input's rank."""
        if is_op(node, *RESHAPES):
            node.op_type = "Identity"
            del node.input[1:], node.attribute[:]
        elif is_op(node, "ReduceMean") and len(node.input) > 1:
            node.input[1] = self._editor.store("last_axis", np.array([-1], np.int64))
        elif is_op(node, "ReduceMean", *ALONG_A_ROW):
            last = helper.make_attribute(*(("axes", [-1]) if node.op_type == "ReduceMean" else ("axis", -1)))
            assign(node.attribute, [*(attribute for attribute in node.attribute if attribute.name != last.name), last])

    def _has_tokens(self, name: str) -> bool:
        shapes = self._editor.shapes
        return not shapes[name].stem and shapes[name].dims[:-1] in (self._rows, (shapes.sizes.product(self._rows),))

    def _is_shared(self, name: str) -> bool:
        """Return whether it is the same for all tokens, and adds no axis to them."""
        shape = self._editor.shapes[name]
        return not shape.stem and shape.dims[:-1] in ((), (1,))

    def _works_on_last_axis(self, node: NodeProto) -> bool:
        if not is_op(node, *ALONG_A_ROW):
            return False
        return self._editor.shapes.is_last_axis(attributes(node).get("axis", ALONG_A_ROW[node.op_type]), node.input[0])
