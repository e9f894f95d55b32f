"""Reading the MixQ nodes of a model back."""

from dataclasses import dataclass

from onnx import NodeProto, TensorProto

from mixq_onnx.errors import MixQError
from mixq_onnx.graph.model import Model
from mixq_onnx.graph.prepare import is_mixq
from mixq_onnx.graph.walk import all_graphs, all_nodes, attributes
from mixq_onnx.ops import DYNAMIC, FORMAT_VERSION, FUSED, OPS, SCHEMES, Linear, Packed
from mixq_onnx.ops.attention import ATTENTION
from mixq_onnx.ops.fused import UNFUSED, fusion_of

SCHEME_OF = {op.name: scheme for scheme, op in (*SCHEMES.items(), *DYNAMIC.items())}
SCHEME_OF |= {op.name: scheme for (scheme, _), op in FUSED.items()}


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
    def scheme(self) -> str:
        return SCHEME_OF[self.op.name]

    @property
    def is_plain(self) -> bool:
        """Whether it has taken in no norm, activation or Add."""
        return fusion_of(self.op) == UNFUSED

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


def quantized_nodes(model: Model) -> list[QuantizedNode]:
    """Those of a prepared model, at any depth and in the order of the graph. No weight is read."""
    stored = {tensor.name: tensor for graph in all_graphs(model.proto.graph) for tensor in graph.initializer}
    nodes = [node for node in all_nodes(model.proto.graph) if is_mixq(node.op_type) and node.op_type not in ATTENTION]
    return [_checked(node, stored, model) for node in nodes]


def _checked(node: NodeProto, stored: dict[str, TensorProto], model: Model) -> QuantizedNode:
    given = attributes(node)
    version = given.get("plugin_version", b"")
    if node.op_type not in OPS or version != FORMAT_VERSION.encode():
        raise MixQError(
            f"{model.name}: layer '{node.name}' is a {node.op_type} of a format that this release doesn't know; "
            "upgrade mixq-onnx"
        )
    op = OPS[node.op_type]
    tensors = {role: stored[name] for role, name in zip(op.stored, node.input[1:], strict=False) if name in stored}
    if missing := [name for name in (*op.stored, *op.options) if name not in tensors and name not in given]:
        raise MixQError(f"{model.name} is damaged: layer '{node.name}' has no stored {missing[0]}")
    found = QuantizedNode(node, op, tensors, {name: given[name] for name in op.options}, model)
    if not _shapes_agree(found):
        raise MixQError(f"{model.name} is damaged: the tensors of layer '{node.name}' have shapes that don't agree")
    return found


def _shapes_agree(found: QuantizedNode) -> bool:
    shapes = {role: tuple(tensor.dims) for role, tensor in found.tensors.items()}
    return (
        all(len(shapes[role]) == 1 for role in ("scale", "column_gain", "outlier_index"))
        and shapes["weight"][:-1] == shapes["bias"] == (found.n,)
        and shapes["outlier_weight"] == (found.n, found.outliers)
        and all(shapes[role] == (found.k,) for role in fusion_of(found.op).prologue.stored)
        and (len(found.node.input), len(found.node.output)) == (len(found.op.inputs), len(found.op.outputs))
    )
