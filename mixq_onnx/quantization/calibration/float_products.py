"""This module lets a GPU run our ops' functions. ONNX Runtime's CUDA provider has no product of unsigned bytes."""

from onnx import TensorProto

from mixq_onnx.graph.model import Model
from mixq_onnx.graph.walk import assign, is_op, opset_of
from mixq_onnx.ops.builder import Builder, is_mixq


def with_float_products(model: Model) -> Model:
    """Return a model whose MixQ functions multiply their codes in fp32, which holds sums up to 2 ** 24 exactly."""
    model = model.copy()
    for function in (each for each in model.proto.functions if is_mixq(each.name)):
        b = Builder(opset_of(model.proto), stem="float_product")
        for node in function.node:
            if is_op(node, "MatMulInteger"):
                codes, levels = (b("Sub", b.fp32(node.input[i]), b.fp32(node.input[i + 2])) for i in (0, 1))
                b("Cast", b("MatMul", codes, levels), outputs=node.output, to=TensorProto.INT32)
            else:
                b.nodes.append(node)
        assign(function.node, b.nodes)
    return model
