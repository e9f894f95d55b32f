"""Adding expressions to the graph."""

import numpy as np
from onnx import NodeProto, helper

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.prepare import is_mixq
from mixq_onnx.ops import DOMAIN
from mixq_onnx.passes.attention.expressions import Expression, Number, Step, Term, step


class Writer:
    """Writes each expression once in a scope. New nodes follow the node `beside`, whose outputs must be final."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self._written: dict[tuple[int, Expression], str] = {}

    def release(self, name: str) -> str:
        """Free a value's name for `define`. Gives the new name of what its producer makes."""
        flow, fresh = self._editor.flow, self._editor.names.fresh(name)
        outputs = flow.producer[name].output
        outputs[list(outputs).index(name)] = fresh
        flow.scope[fresh] = flow.scope[name]
        return fresh

    def define(self, name: str, value: Step, beside: NodeProto) -> None:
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
        name = self._editor.names.fresh(f"{beside.name or beside.op_type}/{value.op}")
        domain = DOMAIN if is_mixq(value.op) else None
        node = helper.make_node(value.op, inputs, [output or name], name, domain=domain, **dict(value.attributes))
        self._editor.insert_after(beside, node)
        return node.output[0]
