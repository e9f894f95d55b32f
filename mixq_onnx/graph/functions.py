"""This module gives a model the ONNX function behind each of its MixQ ops, so that any runtime can run it."""

from onnx import ModelProto

from mixq_onnx.graph.walk import assign, import_domain, model_nodes, opset_of
from mixq_onnx.ops import DOMAIN, op_of

_FUNCTIONS_IR_VERSION = 8
_DEFAULT_ATTRIBUTES_IR_VERSION = 9


def define_ops(proto: ModelProto) -> None:
    """Add the function behind each MixQ op in use, also behind those of an earlier run, whose opset may have risen."""
    used = {node.op_type for node in model_nodes(proto) if node.domain == DOMAIN}
    ours = {name: op.function(opset_of(proto)) for name in sorted(used) if (op := op_of(name))}
    others = [f for f in proto.functions if not (f.domain == DOMAIN and op_of(f.name))]
    assign(proto.functions, [*others, *ours.values()])
    if not ours:
        return
    import_domain(proto, DOMAIN)
    defaults = any(function.attribute_proto for function in ours.values())
    proto.ir_version = max(proto.ir_version, _DEFAULT_ATTRIBUTES_IR_VERSION if defaults else _FUNCTIONS_IR_VERSION)
