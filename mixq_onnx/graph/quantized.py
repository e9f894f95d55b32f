"""This module reads the MixQ nodes of a model back, and checks what they store."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto

from mixq_onnx.graph.model import FLOATS, Model, dtype_of
from mixq_onnx.graph.walk import all_nodes, attributes, initializers
from mixq_onnx.ops import Linear, Op, Packed, op_of
from mixq_onnx.ops.builder import is_mixq
from mixq_onnx.ops.linear import layer_sizes
from mixq_onnx.ops.weights import DEFAULT_GROUP_SIZE, GROUP_SIZES
from mixq_onnx.support.errors import MixQError


@dataclass(frozen=True, eq=False)
class QuantizedNode:
    node: NodeProto
    op: Linear
    tensors: dict[str, TensorProto]
    """By the names of the op's inputs."""
    options: dict[str, float]
    model: Model

    @property
    def key(self) -> str:
        return self.node.name or self.node.output[0]

    @property
    def n(self) -> int:
        return self.tensors["scale"].dims[0]

    @property
    def k(self) -> int:
        return self.tensors["column_gain"].dims[0]

    @property
    def outliers(self) -> int:
        return self.tensors["outlier_index"].dims[0]

    def read(self) -> Packed:
        return Packed({role: self.model.weights.array(tensor) for role, tensor in self.tensors.items()}, self.options)


def change_op(node: NodeProto, op: Op) -> None:
    """Give a MixQ node another op's type and version."""
    node.op_type = op.name
    next(attribute for attribute in node.attribute if attribute.name == "plugin_version").s = op.version.encode()


def quantized_nodes(model: Model) -> list[QuantizedNode]:
    """Return the linear MixQ nodes of a prepared model, at any depth and in the order of the graph.

    A node whose tensors don't fit its op is refused, so no kernel or export can be led outside them. No weight is read.
    """
    stored = initializers(model.proto.graph)
    return [_checked(node, op, stored, model) for node, op in mixq_nodes(model) if isinstance(op, Linear)]


def mixq_nodes(model: Model) -> Iterator[tuple[NodeProto, Op]]:
    """Yield each MixQ node of a prepared model, at any depth, with its op. One from a later release is refused."""
    for node in (node for node in all_nodes(model.proto.graph) if is_mixq(node.op_type)):
        if not (op := op_of(node.op_type)) or attributes(node).get("plugin_version") != op.version.encode():
            raise MixQError(
                f"{model.name}: '{node.name}' is a {node.op_type} of a format that this release doesn't know; "
                "upgrade mixq-onnx"
            )
        yield node, op


def _checked(node: NodeProto, op: Linear, stored: dict[str, TensorProto], model: Model) -> QuantizedNode:
    given = attributes(node)
    tensors = {role: stored[name] for role, name in zip(op.stored, node.input[1:], strict=False) if name in stored}
    if missing := [name for name in (*op.stored, *op.options) if name not in tensors and name not in given]:
        raise MixQError(f"{model.name} is damaged: layer '{node.name}' has no stored {missing[0]}")
    found = QuantizedNode(node, op, tensors, {name: given[name] for name in op.options}, model)
    if fault := _form_fault(found, given.get("dtype")) or _tensor_fault(found, given["dtype"]):
        raise MixQError(f"{model.name} is damaged: layer '{node.name}' {fault}")
    return found


def _form_fault(found: QuantizedNode, dtype: object) -> str | None:
    """Say what is wrong with the things from which the tensors' shapes and types follow."""
    node, op = found.node, found.op
    if (len(node.input), len(node.output)) != (len(op.inputs), len(op.outputs)):
        return f"should have {len(op.inputs)} inputs and {len(op.outputs)} outputs"
    if dtype not in FLOATS:
        return "has a dtype other than fp32, fp16 and bf16"
    if "group_size" in op.options and found.options["group_size"] not in GROUP_SIZES:
        return f"should have groups of one of {GROUP_SIZES} columns, not {found.options['group_size']}"
    for role in ("scale", "column_gain", "outlier_index"):
        if len(found.tensors[role].dims) != 1:
            return f"has tensors of types or shapes that don't agree: its {role} should be a vector"
    return None


def _tensor_fault(found: QuantizedNode, dtype: int) -> str | None:
    k, group_size = found.k, int(found.options.get("group_size", DEFAULT_GROUP_SIZE))
    sizes, types = layer_sizes(found.n, k, found.outliers, group_size), found.op.input_types(dtype)
    shapes = {role: found.op.tensors[role].shape_for(sizes) for role in found.tensors}
    for role, tensor in found.tensors.items():
        if (tensor.data_type, *tensor.dims) != (types[role], *shapes[role]):
            wanted = f"{dtype_of(types[role])} {list(shapes[role])}"
            return f"has tensors of types or shapes that don't agree: its {role} should be {wanted}"
    index = found.model.weights.array(found.tensors["outlier_index"])
    return f"has an outlier column that is not among its {k} columns" if np.any((index < 0) | (index >= k)) else None
