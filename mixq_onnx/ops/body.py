"""Writing an op's meaning as an ONNX function of standard ops."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, NodeProto, TensorProto, helper, numpy_helper

DOMAIN = "trt.plugins"  # where ONNX Runtime's TensorRT provider looks for plugins
NAMESPACE = ""
FORMAT_VERSION = "1"
"""Each op keeps the version of the format that it came with. This is the first."""


@dataclass(frozen=True)
class Ref:
    """Stands for one of the function's own attributes."""

    name: str
    type: AttributeProto.AttributeType = AttributeProto.INT


class Body:
    """Calling it adds a node and gives the name of its output. An input that is not a name becomes a Constant."""

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.nodes: list[NodeProto] = []

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> str:
        return self.several(1, op, *inputs, **attributes)[0]

    def several(self, count: int, op: str, *inputs: Any, **attributes: Any) -> list[str]:
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        outputs = [f"{op}_{len(self.nodes)}_{index}" for index in range(count)]
        node = helper.make_node(op, names, outputs)
        for key, value in attributes.items():
            node.attribute.append(
                AttributeProto(name=key, ref_attr_name=value.name, type=value.type)
                if isinstance(value, Ref)
                else helper.make_attribute(key, value)
            )
        self.nodes.append(node)
        return outputs

    def fp32(self, value: str) -> str:
        return self("Cast", value, to=TensorProto.FLOAT)

    def narrow(self, value: str) -> str:
        """To the node's own float type."""
        return self("Cast", value, to=Ref("dtype"))

    def reduce(self, op: str, value: str, axis: int, *, keepdims: bool = True) -> str:
        if self.opset >= 18:
            return self(op, value, [axis], keepdims=int(keepdims))
        return self(op, value, axes=[axis], keepdims=int(keepdims))

    def function(
        self, name: str, inputs: Sequence[str], outputs: Sequence[str], attributes: Sequence[str]
    ) -> FunctionProto:
        attributes = ["plugin_namespace", "plugin_version", *attributes]
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_function(DOMAIN, name, inputs, outputs, self.nodes, opsets, attributes)

    def _constant(self, value: Any) -> str:
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        return self("Constant", value=numpy_helper.from_array(array))
