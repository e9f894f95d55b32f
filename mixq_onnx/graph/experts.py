"""This module reads mixtures of experts in their two forms: the neutral node in float, and the stored MixQ node.

Every form that a model may have becomes the neutral node, FloatExperts, which no file ever holds. It has the formula
of ops/experts.py, and the inputs x, ids, shares, up_weight [E,N,H], down_weight [E,H,I], up_bias and down_bias. A bias
may be left out. A gated activation has all its gates first.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto

from mixq_onnx.graph.model import FLOATS, Model
from mixq_onnx.graph.walk import all_nodes, attributes, initializers
from mixq_onnx.ops import DOMAIN, Experts
from mixq_onnx.ops.experts import DOWN, SIDES, UP
from mixq_onnx.ops.prologues import EXPERT_ACTIVATIONS, Prologue
from mixq_onnx.ops.weights import DEFAULT_GROUP_SIZE, GROUP_SIZES
from mixq_onnx.support.errors import MixQError

FLOAT_EXPERTS = "FloatExperts"
_STACKS = ("up_weight", "down_weight", "up_bias", "down_bias")
_EXPERT = "/expert_"


@dataclass(frozen=True, eq=False)
class Mixture:
    """A mixture is a node of either form, with its stacked tensors by role."""

    node: NodeProto
    tensors: Mapping[str, TensorProto]
    op: Experts | None
    """It is None for the neutral node."""

    @property
    def key(self) -> str:
        return self.node.name or self.node.output[0]

    @property
    def count(self) -> int:
        return self.tensors["up_weight"].dims[0]

    @property
    def weights(self) -> int:
        """The number of weights in all its layers."""
        return self.count * sum(n * k for n, k in map(self.shape, SIDES))

    @property
    def element_type(self) -> int:
        return self.tensors["up_column_gain" if self.op else "up_weight"].data_type

    @property
    def prologue(self) -> Prologue:
        return self.op.prologue if self.op else EXPERT_ACTIVATIONS[attributes(self.node)["activation"].decode()]

    def shape(self, side: str) -> tuple[int, int]:
        """Return N and K of each layer of one side."""
        up, hidden = (self.tensors[f"{each}_weight"].dims[1] for each in SIDES)
        return (up, hidden) if side == UP else (hidden, up // self.prologue.width)

    def outliers(self, side: str) -> int:
        return self.tensors[f"{side}_outlier_index"].dims[1]

    def expert_key(self, expert: int) -> str:
        return f"{self.key}{_EXPERT}{expert}"

    def layer_key(self, side: str, expert: int) -> str:
        return f"{self.expert_key(expert)}/{side}"

    def value(self, side: str, expert: int, part: str) -> str:
        """Return the name that a layer's "input", "product" or "output" has once the mixture is spelled out."""
        return f"{self.layer_key(side, expert)}:{part}"


def mixture_of(name: str) -> str | None:
    """Return the key of the mixture to which a layer, or a value that is spelled out for an expert, belongs."""
    key, found, _ = name.rpartition(_EXPERT)
    return key if found else None


def is_float_experts(node: NodeProto) -> bool:
    return (node.domain, node.op_type) == (DOMAIN, FLOAT_EXPERTS)


def float_mixtures(model: Model) -> list[Mixture]:
    """List the neutral nodes, at any depth and in the order of the graph."""
    stored = initializers(model.proto.graph)
    return [
        Mixture(node, {role: stored[name] for role, name in zip(_STACKS, node.input[3:], strict=False) if name}, None)
        for node in filter(is_float_experts, all_nodes(model.proto.graph))
    ]


def quantized_mixtures(model: Model) -> list[Mixture]:
    """List the stored nodes likewise. One whose tensors don't fit its op is refused. No weight is read."""
    stored, found = initializers(model.proto.graph), []
    for node in all_nodes(model.proto.graph):
        if op := Experts.named(node.op_type):
            tensors = {role: stored[x] for role, x in zip(op.stored, node.input[3:], strict=False) if x in stored}
            found.append(Mixture(node, tensors, op))
            if fault := _fault(found[-1], op, model):
                raise MixQError(f"{model.name} is damaged: the mixture of experts '{node.name}' {fault}")
    return found


def _fault(mixture: Mixture, op: Experts, model: Model) -> str | None:
    given, tensors = attributes(mixture.node), mixture.tensors
    if missing := [name for name in (*op.stored, *op.options) if name not in tensors and name not in given]:
        return f"has no stored {missing[0]}"
    group_size = given.get("group_size", DEFAULT_GROUP_SIZE)
    if given.get("dtype") not in FLOATS or group_size not in GROUP_SIZES or len(mixture.node.input) != len(op.inputs):
        return "has a wrong dtype, group size or number of inputs"
    if wrong := [role for role in op.stored if len(tensors[role].dims) != len(op.tensors[role].shape)]:
        return f"has a {wrong[0]} of the wrong rank"
    outliers, types = {side: mixture.outliers(side) for side in SIDES}, op.input_types(given["dtype"])
    sizes = op.sizes(mixture.count, *mixture.shape(DOWN), outliers, group_size)
    for role, tensor in tensors.items():
        if (tensor.data_type, *tensor.dims) != (types[role], *op.tensors[role].shape_for(sizes)):
            return f"has tensors of types or shapes that don't agree, such as its {role}"
    for side in SIDES:
        index = model.weights.array(tensors[f"{side}_outlier_index"])
        if np.any((index < 0) | (index >= mixture.shape(side)[1])):
            return "has an outlier column that is not among its columns"
    return None
