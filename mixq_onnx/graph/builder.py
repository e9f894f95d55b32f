"""This module builds new nodes under names that nothing else in the graph has."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper
from onnx_graphsurgeon.exporters.onnx_exporter import OnnxExporter

from mixq_onnx.graph.prepare import is_mixq
from mixq_onnx.graph.walk import Names, attributes
from mixq_onnx.ops import DOMAIN


class Builder:
    """A call adds a node to `nodes` and returns its first output. An input that is an array becomes a Constant.

    A node is named `stem/Op`, and so is its output unless `outputs` is given.
    """

    def __init__(self, names: Names, stem: str, nodes: Any = None) -> None:
        """`nodes` is a list, or a graph's own field, to append to."""
        self._names, self._stem = names, stem
        self.nodes = [] if nodes is None else nodes

    def __call__(self, op_type: str, *inputs: str | np.ndarray, **options: Any) -> str:
        return self.node(op_type, *inputs, **options).output[0]

    def node(
        self, op_type: str, *inputs: str | np.ndarray, outputs: Sequence[str] | None = None, **options: Any
    ) -> NodeProto:
        """Add a node and return it."""
        given = [x if isinstance(x, str) else self("Constant", value=numpy_helper.from_array(x)) for x in inputs]
        name, domain = self._names.fresh(f"{self._stem}/{op_type}"), DOMAIN if is_mixq(op_type) else None
        self.nodes.append(helper.make_node(op_type, given, [name] if outputs is None else outputs, name, domain=domain))
        self.nodes[-1].attribute.extend(OnnxExporter.export_attributes(options))
        return self.nodes[-1]

    def inline(self, body: Iterable[NodeProto], values: Mapping[str, str], caller: NodeProto) -> None:
        """Add a function's nodes. `values` renames its inputs and results, and `caller` gives its attributes."""
        values, given = dict(values), attributes(caller)
        for old in body:
            own = {a.name: given[a.ref_attr_name] for a in old.attribute if a.ref_attr_name}
            new = self.node(old.op_type, *(values.get(name, name) for name in old.input), **own)
            new.attribute.extend(a for a in old.attribute if not a.ref_attr_name)
            fresh = [new.name, *(self._names.fresh(new.name) for _ in old.output[1:])]
            new.output[:] = map(values.setdefault, old.output, fresh)
