"""This module multiplies by a transposed weight without copying it, since a tied head can take gigabytes."""

from onnx import ModelProto, TensorProto, helper

from mixq_onnx.graph.model import is_lazy
from mixq_onnx.graph.surgery import rewire
from mixq_onnx.graph.walk import attributes, is_op

_RUNTIME_DOMAIN = "com.microsoft"
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)


def fold_transposes(stage: ModelProto) -> None:
    """Turn MatMul(x, Transpose(weight)) into ONNX Runtime's own op, which reads the weight as it is stored."""
    graph = stage.graph
    matrices = {t.name for t in graph.initializer if is_lazy(t) and len(t.dims) == 2 and t.data_type in _FLOATS}
    transposed = {
        node.output[0]: node.input[0]
        for node in graph.node
        if is_op(node, "Transpose") and node.input[0] in matrices and attributes(node).get("perm", [1, 0]) == [1, 0]
    }
    products = [node for node in graph.node if is_op(node, "MatMul") and node.input[1] in transposed]
    if not products:
        return
    for node in products:
        node.domain, node.op_type, node.input[1] = _RUNTIME_DOMAIN, "FusedMatMul", transposed[node.input[1]]
        node.attribute.append(helper.make_attribute("transB", 1))
    if all(entry.domain != _RUNTIME_DOMAIN for entry in stage.opset_import):
        stage.opset_import.append(helper.make_opsetid(_RUNTIME_DOMAIN, 1))
    rewire(graph, {})
