"""This module holds the one builder of nodes, for an op's ONNX function, for a pass and for a generated model."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from onnx import NodeProto, TensorProto, helper, numpy_helper
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter

DOMAIN = "trt.plugins"
"""The MixQ ops have the domain in which ONNX Runtime's TensorRT provider looks for plugins."""
MICROSOFT = "com.microsoft"
"""ONNX Runtime's own ops have this domain."""

Ref = gs.Node.AttributeRef
"""In an op's function, it stands for one of the calling node's attributes."""


def is_mixq(op_type: str) -> bool:
    return op_type.startswith("MixQ")


class Names:
    """This hands out names that nothing else has."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._count: dict[str, int] = {}

    def fresh(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._count[stem] = self._count.get(stem, 1) + 1
            name = f"{stem}_{self._count[stem]}"
        self._taken.add(name)
        return name


class Builder:
    """A call adds a node to `nodes` and returns its output. An input that is not a name becomes a constant.

    A node is named `stem/Op`, and so is its output unless `outputs` is given.
    """

    def __init__(self, opset: int, names: Names | None = None, stem: str = "") -> None:
        self.opset, self._names, self._prefix = opset, names or Names(), stem and f"{stem}/"
        self.nodes: list[NodeProto] = []

    def __call__(self, op_type: str, *inputs: Any, **options: Any) -> str:
        return self.node(op_type, *inputs, **options).output[0]

    def node(
        self, op_type: str, *inputs: Any, name: str = "", outputs: Sequence[str] = (), domain: str = "", **options: Any
    ) -> NodeProto:
        """Add a node and return it."""
        given = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        fresh, domain = self._names.fresh(self._prefix + op_type), DOMAIN if is_mixq(op_type) else domain
        self.nodes.append(helper.make_node(op_type, given, outputs or [fresh], name or fresh, domain=domain or None))
        self.nodes[-1].attribute.extend(OnnxExporter.export_attributes(options))
        return self.nodes[-1]

    def several(self, count: int, op_type: str, *inputs: Any, **options: Any) -> list[str]:
        """Add a node with `count` outputs, and return those."""
        node = self.node(op_type, *inputs, **options)
        node.output.extend(self._names.fresh(node.name) for _ in range(count - 1))
        return list(node.output)

    def constant(self, value: Any) -> str:
        """Add a constant. A Python float becomes fp32."""
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        return self("Constant", value=numpy_helper.from_array(array))

    def fp32(self, value: str) -> str:
        return self("Cast", value, to=TensorProto.FLOAT)

    def narrow(self, value: str) -> str:
        """Cast a value in an op's function to the calling node's float type."""
        return self("Cast", value, to=Ref("dtype", int))

    def reduce(self, op_type: str, value: str, axis: int, *, keepdims: bool = True) -> str:
        if self.opset >= 18:
            return self(op_type, value, [axis], keepdims=int(keepdims))
        return self(op_type, value, axes=[axis], keepdims=int(keepdims))

    def rename(self, values: Mapping[str, str], first: int = 0) -> None:
        """Rename these values in the nodes from the `first` on."""
        for node in self.nodes[first:]:
            for side in (node.input, node.output):
                side[:] = [values.get(name, name) for name in side]

    def bind(self, values: Mapping[str, str], caller: NodeProto) -> None:
        """Fit the nodes into the place of `caller`: rename these values, and give each `Ref` the caller's attribute."""
        given = {attribute.name: attribute for attribute in caller.attribute}
        self.rename(values)
        for node in self.nodes:
            for attribute, name in [(each, each.name) for each in node.attribute if each.ref_attr_name]:
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
