"""This module adds expressions to the graph."""

import numpy as np
from onnx import NodeProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.passes.attention.expressions import Expression, Number, Step, Term, step


class ExpressionWriter:
    """A writer adds each expression once in a scope. New nodes follow the node `beside`."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._written: dict[tuple[int, Expression], str] = {}
        self._descriptions: dict[Step, str] = {}

    def describe(self, value: Step, description: str) -> None:
        """Give a doc string to the node that this expression will become."""
        self._descriptions[value] = description

    def define(self, name: str, value: Step, beside: NodeProto) -> None:
        """Write an expression under a name that the editor has released."""
        if self._key(value, beside) in self._written:
            value = step("Identity", value)
        self._written[self._key(value, beside)] = self._node(value, beside, name)

    def write(self, value: Expression, beside: NodeProto) -> str:
        if isinstance(value, str):
            return value
        if isinstance(value, Term):
            return self.write(value.source, beside)
        if (key := self._key(value, beside)) not in self._written:
            if isinstance(value, Step):
                self._written[key] = self._node(value, beside)
            else:
                array = value.array if isinstance(value, Number) else np.array(value, np.int64)
                self._written[key] = self._editor.store("attention.constant", array)
        return self._written[key]

    def _key(self, value: Expression, beside: NodeProto) -> tuple[int, Expression]:
        return self._editor.flow.scope[beside.output[0]], value

    def _node(self, value: Step, beside: NodeProto, output: str | None = None) -> str:
        inputs = [self.write(operand, beside) for operand in value.inputs]
        b = self._editor.builder(beside.name or beside.op_type)
        name = b(value.op, *inputs, outputs=[output] if output else (), **dict(value.attributes))
        if value in self._descriptions:
            b.nodes[-1].doc_string = self._descriptions[value]
        self._editor.insert(beside, b.nodes)
        return name
