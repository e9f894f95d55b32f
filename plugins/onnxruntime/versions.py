"""The versions that a built model states, which decide how old an ONNX Runtime can open it."""

from onnx import ModelProto, TensorProto, helper

from mixq_onnx.graph.model import Model
from mixq_onnx.graph.walk import all_tensors, assign, model_nodes

_OLDEST_IR_VERSION = 9  # the newest that ONNX Runtime 1.17 reads


def lower_versions(model: Model) -> Model:
    """Return a copy that states no newer IR version than it needs, and imports no domain that it doesn't use.

    Exporters state the newest that they know, and ONNX Runtime refuses a version past its own even if nothing needs it.
    """
    lowered = model.copy()
    proto = lowered.proto
    used = {"", "ai.onnx", *(node.domain for node in model_nodes(proto))}
    assign(proto.opset_import, [entry for entry in proto.opset_import if entry.domain in used])
    if not _needs_later_ir(proto):
        for_opsets = helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
        proto.ir_version = min(proto.ir_version, max(for_opsets, _OLDEST_IR_VERSION))
    return lowered


def _needs_later_ir(proto: ModelProto) -> bool:
    """Return whether the model has types of under 8 bits, overloads or sharding, which came after IR version 9."""
    interface = (value.type.tensor_type.elem_type for value in (*proto.graph.input, *proto.graph.output))
    types = {*interface, *(tensor.data_type for tensor in all_tensors(proto))}
    has_overloads = any(function.overload for function in proto.functions)
    return max(types, default=0) >= TensorProto.UINT4 or has_overloads or bool(proto.configuration)
