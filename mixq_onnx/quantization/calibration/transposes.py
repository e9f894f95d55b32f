"""This module multiplies by a transposed weight without copying it, since a tied head can take gigabytes."""

from onnx import TensorProto

from mixq_onnx.graph.editor import Editor
from mixq_onnx.graph.model import is_lazy
from mixq_onnx.graph.walk import attributes, import_domain, is_op
from mixq_onnx.ops.builder import MICROSOFT

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16)


def fold_transposes(editor: Editor) -> None:
    """Turn MatMul(x, Transpose(weight)) into ONNX Runtime's own op, which reads the weight as it is stored."""
    matrices = {t.name for t in editor.graph.initializer if is_lazy(t) and len(t.dims) == 2 and t.data_type in _FLOATS}
    for node in editor.graph.node:
        swap = editor.made_by(node.input[1], node, "Transpose") if is_op(node, "MatMul") else None
        if swap and swap.input[0] in matrices and attributes(swap).get("perm", [1, 0]) == [1, 0]:
            b = editor.builder(node.name)
            b("FusedMatMul", node.input[0], swap.input[0], outputs=node.output, domain=MICROSOFT, transB=1)
            editor.replace(node, b.nodes)
            import_domain(editor.model.proto, MICROSOFT)
