"""Putting MixQ nodes in the place of layers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
from onnx import ModelProto, helper, numpy_helper

from mixq_onnx.graph.model import Model, byte_size
from mixq_onnx.graph.store import Store
from mixq_onnx.graph.surgery import Replacement, Tensors, operate
from mixq_onnx.graph.walk import Names, assign, model_nodes, opset_of
from mixq_onnx.ops import DOMAIN, OPS, SCHEMES, Linear, Packed
from mixq_onnx.ops.attention import ATTENTION
from mixq_onnx.passes.linear.layer import Layer
from mixq_onnx.support.scratch import Scratch

_FUNCTIONS_IR_VERSION = 8
_DEFAULT_ATTRIBUTES_IR_VERSION = 9


@dataclass(frozen=True)
class PackedLayer:
    layer: Layer
    scheme: str
    outliers: int
    packed: Packed
    op: Linear | None = None
    """If it isn't the scheme's plain op."""


@dataclass(frozen=True)
class QuantizedLayer:
    """A layer as the new model holds it."""

    key: str
    scheme: str
    n: int
    k: int
    outliers: int
    stored_bytes: int
    """0 for tensors that an earlier layer already stores."""
    shared: bool
    """Whether an earlier layer stores its weight."""


def rewrite(model: Model, layers: Iterable[PackedLayer], scratch: Scratch) -> tuple[Model, list[QuantizedLayer]]:
    """`layers` were found in `model`, whose opset is high enough. Each is written to `scratch` as it arrives."""
    model = model.copy()
    graph = model.proto.graph
    names = Names.of(graph)
    store = Store(model, names, scratch)
    replacements: dict[str, Replacement] = {}
    replaced, folded = [], set()
    for item in layers:
        layer, op = item.layer, item.op or SCHEMES[item.scheme]
        before = len(store.tensors)
        inputs = [store.add(f"{layer.key}.{role}", array) for role, array in item.packed.tensors().items()]
        added = store.tensors[before:]
        shared = all(tensor.name != inputs[0] for tensor in added)
        size = sum(map(byte_size, added))
        replaced.append(QuantizedLayer(layer.key, item.scheme, layer.n, layer.k, item.outliers, size, shared))
        replacements[layer.product] = partial(
            _nodes, layer, op.name, op.attributes(item.packed.options, item.packed.dtype), inputs, names
        )
        folded |= {tensor.name for constant in (layer.weight, layer.bias) if constant for tensor in constant.tensors}
    graph.initializer.extend(store.tensors)
    # An initializer that is also an input may be overridden, which would no longer reach the layer.
    assign(graph.input, [value for value in graph.input if value.name not in folded])
    operate(graph, replacements)
    define_ops(model.proto)
    return model, replaced


def _nodes(
    layer: Layer, op_type: str, options: dict[str, Any], stored: Sequence[str], names: Names, tensors: Tensors
) -> list[gs.Node]:
    nodes: list[gs.Node] = []

    def add(op: str, inputs: Sequence[str], **attributes: Any) -> str:
        name = names.fresh(f"{layer.key}/{op}")
        nodes.append(gs.Node(op, name, attributes, [tensors[value] for value in inputs], [tensors[name]]))
        return name

    value = add("Transpose", [layer.input], perm=layer.input_perm) if layer.input_perm else layer.input
    value = add(op_type, [value, *stored], **options)
    nodes[-1].name, nodes[-1].domain = layer.key, DOMAIN
    if layer.output_perm:
        value = add("Transpose", [value], perm=layer.output_perm)
    if addend := layer.addend:
        if layer.beta != 1:
            beta = add("Constant", [], value=numpy_helper.from_array(np.array(layer.beta, layer.dtype)))
            addend = add("Mul", [addend, beta])
        add("Add", [value, addend])
    nodes[-1].outputs = [tensors[layer.output]]
    return nodes


def define_ops(proto: ModelProto) -> None:
    """Add the function behind each MixQ op in use, also behind those of an earlier run, whose opset may have risen."""
    used = {node.op_type for node in model_nodes(proto) if node.domain == DOMAIN}
    ours = {name: op.function(opset_of(proto)) for name, op in (OPS | ATTENTION).items() if name in used}
    others = [f for f in proto.functions if not (f.domain == DOMAIN and f.name in OPS | ATTENTION)]
    assign(proto.functions, [*others, *ours.values()])
    if all(entry.domain != DOMAIN for entry in proto.opset_import):
        proto.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    defaults = any(function.attribute_proto for function in ours.values())
    proto.ir_version = max(proto.ir_version, _DEFAULT_ATTRIBUTES_IR_VERSION if defaults else _FUNCTIONS_IR_VERSION)
